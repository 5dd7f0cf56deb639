//! Turns declarations into questions for the C probe, and judges its answers.

use super::Declaration;
use crate::{Field, Origin};

/// One fact, and the statement of `probe.h` that prints the headers' view of it.
pub struct Claim {
    pub name: String,
    pub statement: String,
    expected: Expected,
}

enum Expected {
    Number(u64),
    AtLeast(u64),
    Bits(Field),
}

impl Claim {
    /// What is wrong, if anything. A field's answer is its offset and width in bits.
    pub fn dispute(&self, (first, second): (u64, u64)) -> Option<String> {
        let name = &self.name;
        match self.expected {
            Expected::Number(ours) => {
                (ours != first).then(|| format!("{name} is {ours:#x}, in C {first:#x}"))
            }
            Expected::AtLeast(ours) => {
                (ours > first).then(|| format!("{name} is {ours:#x}, in C {first:#x}"))
            }
            Expected::Bits(Field { offset, width, exact, .. }) => {
                let (offset, width) = (offset as u64, width as u64);
                let inside = first <= offset && offset + width <= first + second;
                (!inside || exact && width != second)
                    .then(|| format!("{name} has {width} bits at {offset:#x}, in C {second} at {first:#x}"))
            }
        }
    }
}

/// Claims, by the headers that can judge them.
#[derive(Default)]
pub struct Claims {
    pub linux: Vec<Claim>,
    pub verbs: Vec<Claim>,
    pub unconfirmed: Vec<String>,
}

impl Claims {
    pub fn add(&mut self, declaration: &Declaration) {
        match *declaration {
            Declaration::Layout { name, origin, size, truncated, fields } => {
                let size = if truncated { Expected::AtLeast } else { Expected::Number }(size as u64);
                self.layout(name, origin, size, fields);
            }
            Declaration::Enum { name, prefix, values } => {
                for &(value, number) in values {
                    self.number(format!("{name}::{value}"), prefix, value, number);
                }
            }
            Declaration::Constant { name, origin, value, .. } => {
                self.number(name.into(), origin, "", value())
            }
        }
    }

    pub fn number(&mut self, name: String, origin: Origin, suffix: &str, number: u64) {
        self.push(name, origin, Expected::Number(number), |c| format!("NUMBER({c}{suffix})"));
    }

    fn layout(&mut self, name: &str, origin: Origin, size: Expected, fields: &[Field]) {
        let bits_per_byte = if matches!(origin, Origin::Ifc(_)) { 1 } else { 8 };
        let c_type = |c: &str| match origin {
            Origin::Ifc(_) => format!("struct mlx5_ifc_{c}_bits"),
            _ if c.starts_with("union ") => c.into(),
            _ => format!("struct {c}"),
        };
        self.push(format!("the size of {name}"), origin, size, |c| {
            format!("NUMBER(sizeof({}) * {bits_per_byte} / 8)", c_type(c))
        });
        for field in fields {
            let (name, member) = (format!("{name}.{}", field.name), field.c_name);
            if !field.exact {
                self.unconfirmed.push(format!("{name} (known only to lie inside {member})"));
            }
            self.push(name, origin, Expected::Bits(*field), |c| {
                if member.contains('(') || member.contains("->") {
                    format!("REACHED({}, {member})", c_type(c))
                } else {
                    format!("MEMBER({}, {member}, {bits_per_byte})", c_type(c))
                }
            });
        }
    }

    fn push(&mut self, name: String, origin: Origin, expected: Expected, ask: impl FnOnce(&str) -> String) {
        match origin {
            Origin::Ifc(c) | Origin::Linux(c) => self.linux.push(Claim { name, statement: ask(c), expected }),
            Origin::Verbs(c) => self.verbs.push(Claim { name, statement: ask(c), expected }),
            Origin::Unconfirmed(source) => self.unconfirmed.push(format!("{name} ({source})")),
        }
    }
}
