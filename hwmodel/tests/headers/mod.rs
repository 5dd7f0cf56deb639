//! Compares everything that the crate declares with Linux's and libibverbs' headers.
//!
//! `layout!`, `open_enum!` and `constants!` register what they declare, so nothing here lists it. With
//! `--nocapture` the check names what no header can confirm.

mod claims;
mod probe;

use std::fs;
use std::path::Path;

use crate::{Field, Layout, OpenEnum, Origin, Qpn, uar};
use claims::{Claim, Claims};

/// What one of the macros declared.
pub(crate) enum Declaration {
    Layout { name: &'static str, origin: Origin, size: usize, truncated: bool, fields: &'static [Field] },
    Enum { name: &'static str, prefix: Origin, values: &'static [(&'static str, u64)] },
    Constant { file: &'static str, name: &'static str, origin: Origin, value: fn() -> u64 },
}

inventory::collect!(Declaration);

impl Declaration {
    pub(crate) const fn layout<L: Layout>(name: &'static str, truncated: bool) -> Self {
        Self::Layout { name, origin: L::ORIGIN, size: L::SIZE, truncated, fields: L::FIELDS }
    }

    pub(crate) const fn open_enum<E: OpenEnum>(name: &'static str) -> Self {
        Self::Enum { name, prefix: E::C_PREFIX, values: E::VALUES }
    }
}

/// A type that a constant can have.
pub(crate) trait Number {
    fn number(self) -> u64;
}

macro_rules! numbers {
    ($($int:ty),*) => {$(
        impl Number for $int {
            fn number(self) -> u64 {
                self as u64
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64, usize);

impl Number for Qpn {
    fn number(self) -> u64 {
        self.0.into()
    }
}

#[test]
#[ignore = "needs gcc, libibverbs-dev and linux-headers-6.12; .ci/suites/10-headers fetches them"]
fn every_declaration_matches_the_c_headers() {
    let mut claims = Claims::default();
    inventory::iter::<Declaration>.into_iter().for_each(|declaration| claims.add(declaration));
    claims.number(
        "cq_arm_word".into(),
        Origin::Linux("cq_arm_word(6, MLX5_CQ_DB_REQ_NOT_SOL, 0xfe123456)"),
        "",
        uar::cq_arm_word(6, true, 0xfe12_3456).into(),
    );

    claims.unconfirmed.sort();
    println!("{} facts checked. No header confirms:", claims.linux.len() + claims.verbs.len());
    claims.unconfirmed.iter().for_each(|name| println!("  {name}"));

    let wrong: Vec<String> = [(probe::linux(), &claims.linux), (probe::verbs(), &claims.verbs)]
        .into_iter()
        .flat_map(|(headers, claims)| claims.iter().zip(headers.answer(claims)))
        .filter_map(|(claim, answer)| Claim::dispute(claim, answer))
        .collect();
    assert!(wrong.is_empty(), "the headers disagree:\n{}", wrong.join("\n"));
}

#[test]
fn every_public_number_is_declared_with_its_origin() {
    let mut seen = 0;
    for_each_source(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut |path, text| {
        for rest in text.split("pub const ").skip(1) {
            let (name, rest) = rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap());
            let Some((_, value)) = rest.strip_prefix(':').and_then(|rest| rest.split_once('=')) else {
                continue;
            };
            let mut words =
                value.split(';').next().unwrap().split(|c: char| !c.is_alphanumeric() && c != '_');
            let has_literal = words.any(|word| word.starts_with(|c: char| c.is_ascii_digit()));
            let registered = inventory::iter::<Declaration>.into_iter().any(|declaration| {
                matches!(declaration, Declaration::Constant { file, name: n, .. } if *n == name && path.ends_with(file))
            });
            assert!(registered || !has_literal, "{}: declare {name} inside `constants!`", path.display());
            seen += 1;
        }
    });
    assert!(seen > 50, "the scan found only {seen} constants");
}

fn for_each_source(directory: &Path, visit: &mut impl FnMut(&Path, &str)) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            for_each_source(&path, visit);
        } else {
            visit(&path, &fs::read_to_string(&path).unwrap());
        }
    }
}
