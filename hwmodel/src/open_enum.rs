//! The `open_enum!` macro, for values that a device or a peer chooses.

/// A number with named values, which can also hold values that have no name here.
pub trait OpenEnum: Copy + core::fmt::Debug {
    /// The headers that have the values, and what they put before each name.
    const C_PREFIX: crate::Origin;
    /// Each value's C name, without the prefix, and its number.
    const VALUES: &'static [(&'static str, u64)];
}

/// Declares `Name(int) = "C_PREFIX" { VALUE = number, }`. `as "NAME"` follows a value whose C name differs.
///
/// The prefix is one of Linux's, unless another [`Origin`](crate::Origin) stands before it.
macro_rules! open_enum {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident($int:ty) = $($origin:ident)? $prefix:literal {
            $($(#[$value_meta:meta])* $value:ident = $number:literal $(as $c:literal)?,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $int);

        impl $name {
            $(
                $(#[$value_meta])*
                #[doc = concat!("\n\nValue ", stringify!($number), ".")]
                pub const $value: Self = Self($number);
            )*

            /// The value's name, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$value => Some(stringify!($value)),)*
                    _ => None,
                }
            }
        }

        impl $crate::OpenEnum for $name {
            const C_PREFIX: $crate::Origin = [$($crate::Origin::$origin($prefix),)? $crate::Origin::Linux($prefix)][0];
            const VALUES: &'static [(&'static str, u64)] = &[$(([$($c,)? stringify!($value)][0], $number)),*];
        }

        #[cfg(test)]
        inventory::submit!($crate::headers::Declaration::open_enum::<$name>(stringify!($name)));

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }

        field_value!($name, |raw| Self(raw as $int), |value| value.0.into());
    )*};
}
