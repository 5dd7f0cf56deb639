//! The profiler: what it counts, and to which stage it attributes a delay.

use std::num::NonZeroU32;
use std::thread::{self, sleep};
use std::time::Duration;

use bareverbs::profile::{Page, Profiler, Recorder, Report, Stage};
use bareverbs::{
    Access, Completion, CompletionQueue, Connection, Export, Posted, Probe, ProtectionDomain, QpOptions,
    QueuePair, Request, raw,
};
use serde_json::Value;

use crate::support::*;

const DELAY: Duration = Duration::from_millis(40);

struct Bench {
    domain: ProtectionDomain,
    profiler: Profiler,
    pair: QueuePair<Recorder>,
    cq: CompletionQueue<Recorder>,
    far: Connection,
    grant: Export,
}

impl Bench {
    fn new(every: u32) -> Self {
        let (domain, near, far) = loopback(QpOptions::default().send_depth(64).rnr_delay(1));
        let grant = domain.region(8).unwrap().export(.., Access::WRITE).unwrap();
        let profiler = Profiler::timing_every(domain.device(), NonZeroU32::new(every).unwrap()).unwrap();
        let (pair, cq) = profiler.watch(near).into_queues();
        Self { domain, profiler, pair, cq, far, grant }
    }

    fn write_batch(&mut self, count: u64) {
        let mut batch = self.pair.batch();
        (0..count).for_each(|id| batch.post(Request::write(b"data", self.grant.remote()).id(id)).unwrap());
        drop(batch);
        (0..count).for_each(|_| finish(&mut self.cq));
    }
}

fn finish(cq: &mut CompletionQueue<impl Probe>) {
    cq.wait(PATIENCE).unwrap().expect("no completion came").check().unwrap();
}

fn codes(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.code).collect()
}

/// Dawdles inside the post or the poll that its recorder is timing.
struct Slow<'a>(&'a mut Recorder, Stage);

impl Slow<'_> {
    fn dawdle_in(&self, stage: Stage) {
        if self.1 == stage {
            sleep(DELAY);
        }
    }
}

impl Probe for Slow<'_> {
    fn posting(&mut self) {
        self.0.posting();
        self.dawdle_in(Stage::Post);
    }

    fn posted(&mut self, posted: Posted) {
        self.0.posted(posted);
    }

    fn ringing(&mut self, ends_batch: bool) {
        self.0.ringing(ends_batch);
    }

    fn rang(&mut self) {
        self.0.rang();
    }

    fn polling(&mut self) {
        self.0.polling();
    }

    fn polled(&mut self, completion: Option<&Completion>) {
        completion.inspect(|_| self.dawdle_in(Stage::Poll));
        self.0.polled(completion);
    }
}

#[test]
fn a_delay_is_attributed_to_the_stage_that_had_it() {
    const ROUNDS: u64 = 5;
    for slow in Stage::OF_REQUEST {
        let Bench { domain, profiler, mut pair, mut cq, mut far, .. } = Bench::new(1);
        // The recorders move to stand behind `Slow`, and those of a spare connection take their place.
        let (mut poster, mut poller) = profiler.watch(domain.loopback().unwrap().0).into_queues();
        std::mem::swap(pair.probe(), poster.probe());
        std::mem::swap(cq.probe(), poller.probe());
        let mut pair = pair.with_probe(Slow(poster.probe(), slow));
        let mut cq = cq.with_probe(Slow(poller.probe(), slow));
        let dawdle_in = |stage| sleep(if stage == slow { DELAY } else { Duration::ZERO });
        for buffer in domain.buffers(ROUNDS as usize, 8).unwrap() {
            let mut late = Some(buffer);
            if slow != Stage::DoorbellToCompletion {
                far.receive(late.take().unwrap()).unwrap();
            }
            let mut batch = pair.batch();
            batch.post(Request::send(b"data")).unwrap();
            dawdle_in(Stage::BatchWait);
            drop(batch);
            // The send cannot complete until its peer has a receive.
            dawdle_in(Stage::DoorbellToCompletion);
            late.into_iter().for_each(|buffer| far.receive(buffer).unwrap());
            far.wait().unwrap();
            dawdle_in(Stage::CqWait);
            finish(&mut cq);
        }
        let report = profiler.report();
        for stage in Stage::OF_REQUEST {
            let spread = &report.stages[&stage];
            // A busy machine may lengthen any stage, but not every time.
            let delayed = if stage == slow { spread.p50 } else { spread.min } > DELAY.as_nanos() as f64 / 2.0;
            assert_eq!(
                (delayed, spread.samples),
                (stage == slow, ROUNDS),
                "{stage:?} with {slow:?} slow\n{report}"
            );
        }
        let waited = slow == Stage::DoorbellToCompletion;
        assert_eq!(codes(&report).contains(&"rnr_waits"), waited, "{report}");
    }
}

#[test]
fn counts_are_exact_while_only_some_requests_are_timed() {
    let mut bench = Bench::new(16);
    bench.write_batch(7);
    bench.profiler.restart();
    (0..200).for_each(|_| bench.write_batch(8));
    let Bench { profiler, pair, cq, .. } = bench;
    drop((pair, cq));
    let report = profiler.report();
    let counts = &report.counts;
    assert_eq!([counts.requests, counts.inline, counts.completions, counts.bytes], [1600, 1600, 1600, 6400]);
    assert_eq!([counts.doorbells, counts.signalled, counts.registrations], [200, 200, 0]);
    assert!((95..=105).contains(&report.stages[&Stage::Total].samples), "{report}");
    assert_eq!([&report.batch_size, &report.queue_depth].map(|it| it.as_ref().unwrap().max), [8.0; 2]);
    assert!(report.cpu.as_ref().unwrap().model_ns > Some(0.0) && report.overhead.ns_per_request > 0.0);
    assert_eq!(codes(&report), ["longest_stage"]);
}

#[test]
fn wasteful_habits_are_named() {
    let Bench { domain, profiler, mut pair, mut cq, grant, far: _far } = Bench::new(1);
    for _ in 0..32 {
        pair.write(holding(&domain, b"data"), grant.remote()).unwrap();
    }
    (0..32).for_each(|_| finish(&mut cq));
    let report = profiler.report();
    for code in ["all_signalled", "doorbell_per_request", "small_not_inline", "hot_registration"] {
        assert!(codes(&report).contains(&code), "no {code} in {report}");
    }
}

#[test]
#[expect(unsafe_code, reason = "the raw layer")]
fn requests_are_followed_across_threads_and_queue_pairs_and_past_silent_ones() {
    const EACH: u64 = 30;
    let Bench { domain, profiler, pair, mut cq, grant, far: _far } = Bench::new(1);
    let options = QpOptions::default().send_depth(64);
    let [mut second, mut its_peer] = [(); 2].map(|()| domain.queue_pair(&cq, &options).unwrap());
    join(&mut second, &mut its_peer);
    let (mut pairs, remote) = ([pair, profiler.watch(second)], grant.remote());
    thread::scope(|scope| {
        scope.spawn(|| (0..2 * EACH).for_each(|_| finish(&mut cq)));
        for id in 0..2 * EACH {
            for pair in &mut pairs {
                let request =
                    Request::write(raw::Data::Inline(&[b"data"]), remote).id(id).signalled(id % 2 == 1);
                // SAFETY: inline data is copied before the call returns.
                unsafe { pair.post_raw(request) }.unwrap();
            }
        }
    });
    let report = profiler.report();
    assert_eq!([report.counts.requests, report.stages[&Stage::Total].samples], [4 * EACH, 2 * EACH]);
}

#[test]
fn what_was_not_measured_is_unavailable() {
    let Bench { profiler, mut pair, cq, grant, far: _far, .. } = Bench::new(1);
    let mut unwatched = cq.with_probe(bareverbs::NoProbe);
    pair.write(b"data", grant.remote()).unwrap();
    finish(&mut unwatched);
    let report = profiler.report();
    assert!(report.cpu.is_none() && !report.stages.contains_key(&Stage::Total));
    assert_says(report, "Unavailable: the stages of a request");
}

#[test]
fn the_trace_parses_nests_and_stays_bounded() {
    let mut bench = Bench::new(1);
    (0..100).for_each(|_| bench.write_batch(50));
    let trace: Value = serde_json::from_str(&bench.profiler.trace().to_string()).unwrap();
    let (mut requests, mut outer, mut row_ends) = (0, 0..0, std::collections::HashMap::new());
    for slice in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X") {
        let [start, length] = ["ts", "dur"].map(|key| (slice[key].as_f64().unwrap() * 1000.0).round() as u64);
        assert_eq!(slice["pid"], bench.pair.number());
        if slice["cat"] == "request" {
            (requests, outer) = (requests + 1, start..start + length);
            assert!(
                row_ends.insert(slice["tid"].as_u64().unwrap(), outer.end) <= Some(start),
                "{slice} overlaps"
            );
        } else {
            assert!(outer.start <= start && start + length <= outer.end, "{slice} is outside {outer:?}");
        }
    }
    assert_eq!(requests, 4096);
}

#[test]
fn the_page_keeps_text_as_text() {
    let mut bench = Bench::new(1);
    bench.write_batch(3);
    let text = "<script>\"&";
    let mut page = Page::new(text);
    page.report(text, bench.profiler.report()).latency(text, [(0, 1.0), (8, 200.0), (64, f64::NAN)]);
    let page = page.to_string();
    assert_eq!(page.matches("&#60;script&#62;&#34;&#38;").count(), 4);
    assert!(["<script", "NaN", "inf", "http:", "https:"].iter().all(|word| !page.contains(word)), "{page}");
}
