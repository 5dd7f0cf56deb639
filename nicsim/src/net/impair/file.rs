//! Reads a fault plan from TOML. Every error names its line.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::value::{self, Parsed, spelling};
use super::{Action, FaultPlan, Rule};
use crate::error::{Error, FaultFileError};
use crate::fault::{DeviceFault, FaultKind};

/// Room for some 100,000 rules.
const MAX_MIB: u64 = 16;
/// Of a key or a value, a complaint repeats so many characters.
const QUOTED: usize = 80;

const RULE_KEYS: [&str; 14] = [
    "action",
    "name",
    "function",
    "direction",
    "peer",
    "qp",
    "opcode",
    "nth",
    "after",
    "count",
    "probability",
    "start",
    "for",
    "every",
];
const ACTION_KEYS: [(&str, &str); 4] =
    [("delay", "delay"), ("jitter", "delay"), ("rate", "rate-limit"), ("burst", "rate-limit")];
const PLAIN_ACTIONS: [Action; 6] =
    [Action::Drop, Action::Duplicate, Action::Reorder, Action::Corrupt, Action::LinkDown, Action::BlackHole];
const ACTIONS: &str = "drop, duplicate, reorder, corrupt, delay, rate-limit, link-down, black-hole";

/// A problem, and the offset at which it lies.
type Complaint = (usize, String);

/// A key in its one spelling, with its value.
struct Entry<'a> {
    key: String,
    at: usize,
    value: &'a DeValue<'a>,
}

fn quote(text: &str) -> String {
    match text.char_indices().nth(QUOTED) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The entries in the order of the file.
fn entries<'a>(table: &'a DeTable<'a>, valid: &[&str]) -> Result<Vec<Entry<'a>>, Complaint> {
    let mut entries: Vec<_> = table
        .iter()
        .map(|(key, value)| Entry {
            key: spelling(key.get_ref()),
            at: key.span().start,
            value: value.get_ref(),
        })
        .collect();
    entries.sort_by_key(|entry| entry.at);
    for (index, Entry { key, at, .. }) in entries.iter().enumerate() {
        if !valid.contains(&key.as_str()) {
            return Err((
                *at,
                format!("unknown key {}; the valid keys are {}", quote(key), valid.join(", ")),
            ));
        }
        if entries[..index].iter().any(|earlier| earlier.key == *key) {
            return Err((*at, format!("`{key}` is given twice")));
        }
    }
    Ok(entries)
}

/// A value as text, so that `5` and `"5"` read the same. A list has commas.
fn text_of(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().to_owned()),
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Array(items) => {
            Some(items.iter().map(|item| text_of(item.get_ref())).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}

impl Entry<'_> {
    fn read<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Complaint> {
        let Self { key, at, value } = self;
        let text =
            text_of(value).ok_or_else(|| (*at, format!("`{key}` cannot be a {}", value.type_str())))?;
        parse(&text).map_err(|expected| (*at, format!("`{key}` is {}, but needs {expected}", quote(&text))))
    }
}

struct Section<'a> {
    at: usize,
    entries: Vec<Entry<'a>>,
}

impl Section<'_> {
    fn find(&self, key: &str) -> Option<&Entry<'_>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    fn optional<T>(&self, key: &str, parse: fn(&str) -> Parsed<T>) -> Result<Option<T>, Complaint> {
        self.find(key).map(|entry| entry.read(parse)).transpose()
    }

    fn required(&self, key: &str) -> Result<&Entry<'_>, Complaint> {
        self.find(key).ok_or_else(|| (self.at, format!("this rule needs the key `{key}`")))
    }

    fn action(&self) -> Result<Action, Complaint> {
        let entry = self.required("action")?;
        Ok(match entry.read(value::name).map(|name| spelling(&name))?.as_str() {
            "delay" => Action::Delay {
                time: self.required("delay")?.read(value::duration)?,
                jitter: self.optional("jitter", value::duration)?.unwrap_or_default(),
            },
            "rate-limit" => Action::RateLimit {
                bytes_per_second: self.required("rate")?.read(value::rate)?,
                burst: self.optional("burst", value::size)?,
            },
            name => match PLAIN_ACTIONS.into_iter().find(|action| action.name() == name) {
                Some(action) => action,
                None => Action::Device(entry.read(device_fault)?),
            },
        })
    }

    fn rule(&self) -> Result<Rule, Complaint> {
        let action = self.action()?;
        let mut rule = Rule::new(action);
        for entry in &self.entries {
            let complain = |problem: &str| Err((entry.at, format!("`{}` {problem}", entry.key)));
            rule = match entry.key.as_str() {
                "name" => rule.name(entry.read(value::name)?),
                "function" => rule.function(entry.read(value::name)?),
                "direction" => rule.direction(entry.read(value::direction)?),
                "peer" => rule.peer(entry.read(value::station)?),
                "qp" => rule.queue_pair(entry.read(value::queue_pair)?),
                "opcode" => rule.operations(entry.read(value::operations)?),
                "nth" if self.find("after").or(self.find("count")).is_some() => {
                    return complain("stands for `after` with a `count` of 1; give one or the others");
                }
                "nth" => rule.nth(entry.read(value::positive)?),
                "after" => rule.after(entry.read(value::number)?),
                "count" => rule.count(entry.read(value::positive)?),
                "probability" => rule.probability(entry.read(value::probability)?),
                "start" => rule.start(entry.read(value::duration)?),
                "for" => rule.lasting(entry.read(value::length)?),
                "every" if self.find("for").is_none() => {
                    return complain("needs `for`, the length of each time");
                }
                "every" => rule.every(entry.read(value::length)?),
                key => {
                    match ACTION_KEYS.iter().find(|&&(known, owner)| known == key && owner != action.name()) {
                        Some((_, owner)) => return complain(&format!("belongs to the action {owner}")),
                        None => rule,
                    }
                }
            };
        }
        Ok(rule)
    }
}

fn device_fault(text: &str) -> Result<DeviceFault, String> {
    match text.split('@').next().unwrap_or_default().parse::<FaultKind>() {
        Ok(_) => text.parse().map_err(|error: crate::fault::ParseFaultError| error.expected.to_owned()),
        Err(error) => Err(format!("one of {ACTIONS}, or {}", error.expected)),
    }
}

fn rule(section: &Spanned<DeValue<'_>>) -> Result<Rule, Complaint> {
    let at = section.span().start;
    let table = section.get_ref().as_table().ok_or((at, "each rule starts with [[rule]]".to_owned()))?;
    let valid: Vec<_> = RULE_KEYS.into_iter().chain(ACTION_KEYS.map(|(key, _)| key)).collect();
    Section { at, entries: entries(table, &valid)? }.rule()
}

fn plan(text: &str) -> Result<FaultPlan, Complaint> {
    let document = DeTable::parse(text).map_err(|error| {
        (error.span().map_or(0, |span| span.start), format!("this is not TOML: {}", error.message()))
    })?;
    let mut plan = FaultPlan::default();
    for entry in entries(document.get_ref(), &["seed", "rule"])? {
        match entry.value {
            _ if entry.key == "seed" => plan.seed = entry.read(value::number)?,
            DeValue::Array(sections) => plan.rules = sections.iter().map(rule).collect::<Result<_, _>>()?,
            _ => return Err((entry.at, "each rule starts with [[rule]], in double brackets".to_owned())),
        }
    }
    Ok(plan)
}

impl FromStr for FaultPlan {
    type Err = FaultFileError;

    fn from_str(text: &str) -> Result<Self, FaultFileError> {
        plan(text).map_err(|(at, problem)| FaultFileError {
            line: 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count(),
            problem,
        })
    }
}

fn read(path: &Path) -> io::Result<String> {
    // Each function reads it anew, and a pipe would be empty the second time.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Files in /proc give no true length.
    let (mut bytes, mut file) = (Vec::new(), File::open(path)?.take((MAX_MIB << 20) + 1));
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 {
        return Err(io::Error::other(format!("it is longer than {MAX_MIB} MiB")));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8; save it so"))
}

impl FaultPlan {
    /// Reads a fault file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = read(path).map_err(Error::system(format!("read the fault file {}", path.display())))?;
        text.parse().map_err(|source| Error::FaultFile { path: path.to_owned(), source })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hwmodel::roce::Operation;

    use super::*;
    use crate::Direction;

    const CLEAN: &str = "seed = 7\n\n[[rule]]\naction = 'delay'\ndelay = '1500us'\nopcode = 'atomic'\n\
        direction = 'in'\nprobability = 0.1\n\n[[rule]]\naction = 'rate-limit'\nrate = '500MB/s'\nburst = 4096\n\n\
        [[rule]]\naction = 'link-down'\nfunction = 'a'\nqp = 0x12\nnth = 1000\nfor = '1s'\n";

    #[test]
    fn other_spellings_read_the_same() {
        let delay = Action::Delay { time: Duration::from_micros(1500), jitter: Duration::ZERO };
        let atomics = [Operation::COMPARE_SWAP, Operation::FETCH_ADD];
        let expected = FaultPlan::new(7)
            .rule(Rule::new(delay).operations(atomics).direction(Direction::In).probability(0.1))
            .rule(Rule::new(Action::RateLimit { bytes_per_second: 500_000_000, burst: Some(4096) }))
            .rule(
                Rule::new(Action::LinkDown)
                    .function("a")
                    .queue_pair(18)
                    .nth(1000)
                    .lasting(Duration::from_secs(1)),
            );
        for (from, to) in [
            ("\n", "\r\n"),
            ("seed", "\u{feff}seed"),
            ("'1500us'", "'1.5 MS'"),
            ("'1500us'", "0.0015"),
            ("'1s'", "1"),
            ("4096", "'4 KiB'"),
            ("'500MB/s'", "'4 Gbit/s'"),
            ("'500MB/s'", "'4Gbps'"),
            ("'500MB/s'", "500_000_000"),
            ("0.1", "'10 %'"),
            ("0x12", "'0x12'"),
            ("'atomic'", "['FETCH_ADD', 'compare-swap']"),
            ("action = 'link-down'", "Action = 'LINK_DOWN'"),
        ] {
            assert_eq!(CLEAN.replace(from, to).parse().as_ref(), Ok(&expected), "{to:?}");
        }
    }

    #[test]
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(17 << 20).unwrap();
        let message = FaultPlan::load(&file).unwrap_err().to_string();
        assert!(message.contains("longer than 16 MiB"), "{message:.200}");
    }

    #[test]
    fn a_mistake_gets_its_line_and_the_remedy() {
        for (from, to, line, remedy) in [
            ("seed", "sead", 1, "valid keys are seed, rule"),
            ("probability", "probabilty", 8, "count, probability, start"),
            ("'delay'", "'dealy'", 4, "corrupt, delay, rate-limit"),
            ("'link-down'", "'removal@never'", 16, "cqe:N"),
            ("delay = '1500us'", "", 3, "needs the key `delay`"),
            ("'1500us'", "1500us", 5, "not TOML"),
            ("'1500us'", &format!("'{}'", "x".repeat(1000)), 5, "xx\"..., but needs"),
            ("0.1", "10", 8, "10%"),
            ("'atomic'", "'atom'", 6, "fetch-add"),
            ("burst", "jitter", 13, "belongs to the action delay"),
            ("'500MB/s'", "0", 12, "500MB/s"),
            ("for = ", "every = ", 20, "needs `for`"),
            ("qp", "count", 19, "one or the others"),
        ] {
            let error = CLEAN.replace(from, to).replace('\n', "\r\n").parse::<FaultPlan>().unwrap_err();
            assert!(error.line == line && error.problem.contains(remedy), "{to}: {error}");
        }
    }
}
