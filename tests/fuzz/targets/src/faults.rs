//! The text of a fault file. A plan that it gives is then followed, since its numbers may be at any extreme.

use std::time::Duration;

use nicsim::{FaultPlan, FrameQueue, Layers, Port};

use crate::Reached;
use crate::card::{ADDRESS, Card, SHARED};
use crate::input::Input;
use crate::mirror::reflect;
use crate::work::Quality;

const TIMES: &[&str] = &["'1ms'", "'1ns'", "0.5", "'1.5 US'", "'1e19s'", "18446744073709551615", "'1e-12'"];
const COUNTS: &[&str] = &["1", "3", "'0x10'", "0b1", "18446744073709551615"];
const ACTIONS: &[&str] = &[
    "'drop'",
    "'duplicate'",
    "'reorder'",
    "'corrupt'",
    "'LINK_DOWN'",
    "'black-hole'",
    "'removal@cqe:2'",
    "'command-timeout'",
    "'delay'",
    "'rate-limit'",
];
const KEYS: [(&str, &[&str]); 12] = [
    ("direction", &["'in'", "'both'", "'out'"]),
    ("probability", &["0.5", "'100 %'", "5e-324"]),
    ("opcode", &["'ack'", "['send', 'WRITE', ['read']]", "'rdma-write-last,atomic'"]),
    ("for", TIMES),
    ("start", TIMES),
    ("after", COUNTS),
    ("count", COUNTS),
    ("nth", COUNTS),
    ("name", &["'a'", "\"\\u00e9\""]),
    ("function", &["'nic'", "'127.255.1.1'"]),
    ("peer", &["'127.255.1.2'", "'02:00:00:00:00:01'"]),
    ("qp", &["1", "0xffffff"]),
];
const ODD_VALUES: &[&str] = &[
    "0",
    "-1",
    "nan",
    "inf",
    "1e999",
    "''",
    "[]",
    "{}",
    "true",
    "1979-05-27",
    "'\u{e9}s'",
    "'9999999999999999999G'",
];

fn line(text: &mut String, input: &mut Input, key: &str, values: &[&str]) {
    let values = if input.one_in(24) { ODD_VALUES } else { values };
    *text += &format!("{key} = {}\n", input.pick(values));
}

fn write(input: &mut Input) -> String {
    let mut text = String::new();
    line(&mut text, input, "seed", COUNTS);
    for _ in 0..=input.below(3) {
        let action = input.pick(ACTIONS);
        text += &format!("[[rule]]\naction = {action}\n");
        if action == "'delay'" {
            ["delay", "jitter"].into_iter().for_each(|key| line(&mut text, input, key, TIMES));
        } else if action == "'rate-limit'" {
            line(&mut text, input, "rate", &["'500MB/s'", "1", "'4 Gbps'", "'1e300GiB/s'"]);
            line(&mut text, input, "burst", &["'4k'", "0", "18446744073709551615"]);
        }
        for (key, values) in KEYS {
            if input.one_in(6) {
                line(&mut text, input, key, values);
                if key == "for" && input.any() {
                    line(&mut text, input, "every", TIMES);
                }
            }
        }
    }
    let mut bytes = text.into_bytes();
    match input.below(8) {
        6 => input.damage(&mut bytes),
        7 => {
            let at = input.below(bytes.len());
            bytes.splice(at..at, input.bytes(64).iter().copied());
        }
        _ => {}
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn run(input: &mut Input) -> Reached {
    let text = write(input);
    let plan = match text.parse::<FaultPlan>() {
        Ok(plan) => plan,
        Err(error) => {
            let line = error.to_string().split([' ', ':']).nth(1).and_then(|line| line.parse().ok());
            assert!(line.is_some_and(|line| (1..=text.split('\n').count()).contains(&line)), "{error}");
            return Reached::PLAN_REFUSED;
        }
    };
    let (mut card, mut now) = (Card::facing_mirror(input), Duration::ZERO);
    let (mut faults, mut wire) = (Layers::following(&plan, &["nic"], ADDRESS, now), FrameQueue::default());
    while let Some(step) = input.step(8) {
        match step {
            0..4 => card.post(input, Quality::Sound),
            4..7 => {
                let next = faults.next_deadline().into_iter().chain(card.bus.next_deadline()).min();
                now = next.unwrap_or(now).clamp(now, now + Duration::from_secs(86_400));
            }
            _ => card.reconnect(input.below(SHARED)),
        }
        card.bus.tick(now);
        faults.tick(now, &mut card.bus);
        faults.transmit(now, &mut wire, &mut card.bus);
        let mut back = FrameQueue::default();
        std::iter::from_fn(|| wire.pop()).for_each(|frame| back.enqueue(&reflect(frame)));
        faults.receive(now, &mut back, &mut card.bus, usize::MAX);
        card.poll();
    }
    card.check_guards();
    card.reached.set(Reached::RULE_FIRED, plan.rules().iter().any(|rule| rule.fired() > 0));
    card.reached
}
