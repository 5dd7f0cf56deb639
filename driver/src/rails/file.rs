//! Reads a bond's options from TOML. Every complaint has a line.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::options::check_weight;
use super::{BondError, BondOptions, Rail, Result};

const BOND_KEYS: &str =
    "listen, timeout, probe-interval, deadline, max-peers, max-message, window and [[rail]]";
const RAIL_KEYS: &str = "device, name, priority, weight and numa-node";
const MAX_BYTES: usize = 1 << 20;

/// A problem, and the offset at which it lies.
type Parsed<T> = Result<T, (usize, String)>;

struct Entry<'a> {
    /// In lower case, with hyphens.
    key: String,
    at: usize,
    value: &'a DeValue<'a>,
}

impl Entry<'_> {
    fn all<'a>(table: &'a DeTable<'a>) -> Parsed<Vec<Entry<'a>>> {
        let entry = |(key, value): (&Spanned<std::borrow::Cow<str>>, &'a Spanned<DeValue<'a>>)| Entry {
            key: key.get_ref().to_ascii_lowercase().replace('_', "-"),
            at: key.span().start,
            value: value.get_ref(),
        };
        let mut entries: Vec<_> = table.iter().map(entry).collect();
        entries.sort_by_key(|entry| entry.at);
        let mut seen = HashSet::new();
        match entries.iter().find(|entry| !seen.insert(entry.key.clone())) {
            Some(entry) => Err((entry.at, format!("`{}` is given in two spellings", entry.key))),
            None => Ok(entries),
        }
    }

    fn read<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let value = match self.value {
            DeValue::String(text) => parse(text.trim()),
            DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix())
                .ok()
                .and_then(|number| parse(&number.to_string())),
            DeValue::Float(number) => {
                number.as_str().parse().ok().and_then(|number: f64| parse(&number.to_string()))
            }
            _ => None,
        };
        value.ok_or_else(|| (self.at, format!("`{}` must be {expected}", self.key)))
    }

    fn parse<T: FromStr>(&self, expected: &str) -> Parsed<T> {
        self.read(expected, |text| text.parse().ok())
    }

    fn duration(&self) -> Parsed<Duration> {
        self.read("a duration such as \"250ms\" or \"30s\"", hwmodel::parse_duration)
    }

    fn size(&self) -> Parsed<u64> {
        self.read("a size such as 4096 or \"4MiB\"", hwmodel::parse_size)
    }

    fn blame<T>(&self, result: Result<T>) -> Parsed<T> {
        result.map_err(|error| (self.at, error.to_string()))
    }

    fn unknown<T>(&self, keys: &str) -> Parsed<T> {
        Err((self.at, format!("there is no key {:?} here; the keys are {keys}", self.key)))
    }
}

impl BondOptions {
    /// Reads a rail file of up to 1 MiB. An error names the line and the cause.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let complain = |line, problem| BondError::File { path: path.to_owned(), line, problem };
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        if read.map_err(|error| complain(None, error.to_string()))? > MAX_BYTES {
            return Err(complain(None, "it is longer than 1 MiB, which no rail file may be".into()));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let text =
            str::from_utf8(bytes).map_err(|error| (error.valid_up_to(), "it must be saved as UTF-8".into()));
        let options = text.and_then(parse).map_err(|(at, problem)| {
            complain(Some(1 + bytes.iter().take(at).filter(|&&byte| byte == b'\n').count()), problem)
        })?;
        if options.rails.is_empty() {
            return Err(complain(None, "it has no [[rail]]".into()));
        }
        Ok(options)
    }
}

fn parse(text: &str) -> Parsed<BondOptions> {
    let table = DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        // Text that was pasted from a page has spaces and quotes that only look right.
        let start = text.as_bytes()[..span.start.min(text.len())].iter().rposition(|&byte| byte == b'\n');
        let line = text[start.map_or(0, |newline| newline + 1)..].split(['\n', '#']).next();
        let odd = line.and_then(|line| line.chars().find(|c| !c.is_ascii()));
        let hint = odd.map(|c| format!("; retype the character U+{:04X} in plain ASCII", u32::from(c)));
        (span.start, format!("{}{}", error.message(), hint.unwrap_or_default()))
    })?;
    let mut options = BondOptions::default();
    for entry in Entry::all(table.get_ref())? {
        options = match entry.key.as_str() {
            "listen" => options.listen(entry.parse("an address and a port, such as \"10.0.0.2:7000\"")?),
            "timeout" => options.timeout(entry.duration()?),
            "probe-interval" => options.probe_interval(entry.duration()?),
            "deadline" => options.deadline(entry.duration()?),
            "max-peers" => options.max_peers(entry.parse("a number")?),
            "max-message" => options.max_message(entry.size()?),
            "window" => options.window(entry.size()?),
            "rail" => rails(&entry)?.into_iter().fold(options, BondOptions::rail),
            _ => return entry.unknown(BOND_KEYS),
        };
        entry.blame(options.check_limits())?;
    }
    Ok(options)
}

fn rails(list: &Entry) -> Parsed<Vec<Rail>> {
    let misshapen = || (list.at, "each rail must start with [[rail]], in double brackets".to_owned());
    let (mut rails, mut names) = (Vec::new(), Vec::new());
    for table in list.value.as_array().ok_or_else(misshapen)? {
        let entries = Entry::all(table.get_ref().as_table().ok_or_else(misshapen)?)?;
        let find = |key| entries.iter().find(|entry| entry.key == key);
        let lack =
            || (table.span().start, "this rail needs a `device`, such as \"sim\" or \"tcp:10.0.0.2\"".into());
        let device = find("device").ok_or_else(lack)?;
        let mut rail: Rail = device.blame(device.parse::<String>("a string")?.parse())?;
        device.blame(rail.name_among(&names))?;
        for entry in &entries {
            rail = match entry.key.as_str() {
                "device" => rail,
                "name" => rail.name(&entry.parse::<String>("a string")?),
                "priority" => rail.priority(entry.parse("a number from 0 to 255")?),
                "weight" => rail.weight(entry.parse("a number from 1 to 255")?),
                "numa-node" => rail.numa_node(entry.parse("a number")?),
                _ => return entry.unknown(RAIL_KEYS),
            };
            entry.blame(check_weight(rail.weight))?;
        }
        names.push(find("name").unwrap_or(device).blame(rail.name_among(&names))?);
        rails.push(rail);
    }
    Ok(rails)
}
