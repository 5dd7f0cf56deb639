//! Declares structs and constants together with the claims that the header test checks.

/// Declares C structs, whose `Default` is all zeroes, and `layout_claims` for the test.
///
/// `as "a.b"` gives a field's name in C where that differs. Fields in a `newer` block are missing from older headers.
macro_rules! c_structs {
    ($(
        $(#[$meta:meta])*
        struct $name:ident { $($field:ident $(as $c_name:literal)?: $type:ty),* $(,)? }
        $(newer { $($newer:ident: $newer_type:ty),* $(,)? })?
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types, reason = "C's name")]
            pub struct $name { $(pub $field: $type,)* $($(pub $newer: $newer_type,)*)? }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: C structs hold only numbers and pointers that may be null.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions that are true if the header agrees.
        #[cfg(test)]
        pub fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                let oldest = [$($(std::mem::offset_of!($name, $newer),)*)? size_of::<$name>()][0];
                claims.push($crate::abi::check::size(name, oldest, size_of::<$name>()));
                $(claims.push($crate::abi::check::field(
                    name,
                    [$($c_name,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ));)*
            )*
            claims
        }
    };
}

/// Declares C constants, in groups of one type, and `constant_claims` for the test.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        /// C expressions that are true if the header agrees.
        #[cfg(test)]
        pub fn constant_claims() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}

pub(crate) use {c_constants, c_structs};
