//! The `layout!` macro, and the bit arithmetic behind its accessors.

use core::fmt::{self, Formatter};

use crate::trace::{self, Path};

/// A fixed-size, big-endian structure that the device reads or writes.
pub trait Layout: Copy + core::fmt::Debug {
    /// Size in bytes, without any list that follows it.
    const SIZE: usize;
    /// The C declaration that this mirrors.
    const ORIGIN: Origin;
    /// Every declared field.
    const FIELDS: &'static [Field];

    /// Copies the structure from the start of `bytes`. What `bytes` is too short to hold reads as zero.
    fn from_prefix(bytes: &[u8]) -> Self;

    /// The structure as the device sees it.
    fn as_bytes(&self) -> &[u8];

    /// The first bit at or after `from` that is set and belongs to no declared field.
    fn first_undeclared_bit(&self, from: usize) -> Option<usize> {
        let bytes = self.as_bytes();
        let mut bit = from;
        while let Some(byte) = bytes.get(bit / 8) {
            let rest = byte << (bit % 8);
            if rest == 0 {
                bit = (bit | 7) + 1;
                continue;
            }
            bit += rest.leading_zeros() as usize;
            // Each command is checked, so one search settles a whole field.
            match Self::FIELDS.iter().find(|f| (f.offset..f.offset + f.width).contains(&bit)) {
                Some(field) => bit = field.offset + field.width,
                None => return Some(bit),
            }
        }
        None
    }
}

/// Where a layout or a number is declared in C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// `struct mlx5_ifc_NAME_bits` in Linux's `mlx5_ifc.h`, which spends one byte on each bit.
    Ifc(&'static str),
    /// An ordinary structure, or an expression, in Linux's headers.
    Linux(&'static str),
    /// An ordinary structure, or an expression, in libibverbs' headers.
    Verbs(&'static str),
    /// In no installed header. The text says where it comes from.
    Unconfirmed(&'static str),
}

/// One field of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Field {
    /// The accessor's name.
    pub name: &'static str,
    /// The C member that is, or holds, the field, or an expression that reaches it.
    pub c_name: &'static str,
    /// False if the field is only part of that member, and no header says which part.
    pub exact: bool,
    /// Bits from the most significant bit of the structure's first byte.
    pub offset: usize,
    /// Width in bits.
    pub width: usize,
}

/// A type that a field can hold.
pub trait FieldValue: Sized + fmt::Debug {
    /// Reads the field at bit `offset`.
    fn get(bytes: &[u8], offset: usize, width: usize) -> Self;
    /// Writes the field at bit `offset`, dropping any bits that do not fit.
    fn put(self, bytes: &mut [u8], offset: usize, width: usize);

    /// Adds the field to a line of the command trace.
    #[doc(hidden)]
    fn show(self, f: &mut Formatter<'_>, path: Path<'_>) -> fmt::Result {
        write!(f, " {path}={self:?}")
    }
}

/// Whether a field lies inside a structure of `size` bytes, and inside its type.
pub(crate) const fn fits<T>(offset: usize, width: usize, size: usize) -> bool {
    offset + width <= size * 8 && width <= size_of::<T>() * 8
}

/// The smallest run of 1, 2, 4 or 8 bytes that holds a field, so that it is reached with one load or store.
#[inline(always)]
const fn container(offset: usize, width: usize) -> (usize, usize) {
    let (first, end) = (offset / 8, (offset + width).div_ceil(8));
    let len = (end - first).next_power_of_two();
    let aligned = first / len * len;
    if end <= aligned + len { (aligned, len) } else { (end - len, len) }
}

#[inline(always)]
fn load(bytes: &[u8]) -> u64 {
    /// One load. Taken apart by a pattern, a field that uses only some of the bytes would get one for each.
    #[inline(always)]
    fn whole<const N: usize>(bytes: &[u8]) -> [u8; N] {
        bytes.as_chunks().0[0]
    }
    match bytes.len() {
        1 => bytes[0].into(),
        2 => u16::from_be_bytes(whole(bytes)).into(),
        4 => u32::from_be_bytes(whole(bytes)).into(),
        8 => u64::from_be_bytes(whole(bytes)),
        _ => unreachable!(),
    }
}

#[inline(always)]
fn store(bytes: &mut [u8], word: u64) {
    match bytes.len() {
        1 => bytes[0] = word as u8,
        2 => bytes.copy_from_slice(&(word as u16).to_be_bytes()),
        4 => bytes.copy_from_slice(&(word as u32).to_be_bytes()),
        _ => bytes.copy_from_slice(&word.to_be_bytes()),
    }
}

impl FieldValue for u64 {
    #[inline(always)]
    fn get(bytes: &[u8], offset: usize, width: usize) -> Self {
        let (start, len) = container(offset, width);
        let shift = (start + len) * 8 - offset - width;
        (load(&bytes[start..start + len]) >> shift) & (u64::MAX >> (64 - width))
    }

    #[inline(always)]
    fn put(self, bytes: &mut [u8], offset: usize, width: usize) {
        let (start, len) = container(offset, width);
        let shift = (start + len) * 8 - offset - width;
        let mask = (u64::MAX >> (64 - width)) << shift;
        let word = &mut bytes[start..start + len];
        store(word, (load(word) & !mask) | ((self << shift) & mask));
    }

    fn show(self, f: &mut Formatter<'_>, path: Path<'_>) -> fmt::Result {
        trace::number(f, path, self)
    }
}

/// Lets a type stand in a field by way of `u64`. The trace shows it as `Debug` does, or else as a `number`.
macro_rules! field_value {
    ($type:ty, |$raw:ident| $from:expr, |$value:ident| $into:expr $(, $shown:ident)?) => {
        impl $crate::FieldValue for $type {
            #[inline(always)]
            fn get(bytes: &[u8], offset: usize, width: usize) -> Self {
                let $raw = <u64 as $crate::FieldValue>::get(bytes, offset, width);
                $from
            }

            #[inline(always)]
            fn put(self, bytes: &mut [u8], offset: usize, width: usize) {
                let $value = self;
                <u64 as $crate::FieldValue>::put($into, bytes, offset, width);
            }

            $(fn show(self, f: &mut Formatter<'_>, path: Path<'_>) -> fmt::Result {
                trace::$shown(f, path, self.into())
            })?
        }
    };
}

field_value!(bool, |raw| raw != 0, |value| value.into(), number);
field_value!(u8, |raw| raw as u8, |value| value.into(), number);
field_value!(u16, |raw| raw as u16, |value| value.into(), number);
field_value!(u32, |raw| raw as u32, |value| value.into(), number);
field_value!(i32, |raw| raw as i32, |value| value as u64);

impl<const N: usize> FieldValue for [u8; N] {
    #[inline(always)]
    fn get(bytes: &[u8], offset: usize, _: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[offset / 8..][..N]);
        value
    }

    #[inline(always)]
    fn put(self, bytes: &mut [u8], offset: usize, _: usize) {
        bytes[offset / 8..][..N].copy_from_slice(&self);
    }

    fn show(self, f: &mut Formatter<'_>, path: Path<'_>) -> fmt::Result {
        trace::hexadecimal(f, path, &self)
    }
}

/// Declares structures as `Name[bytes] = Origin "c name" { field: Type = bit offset, bits; }`.
///
/// `truncated` follows the C name of a structure that goes on past `bytes`. A field may be followed by:
///
/// - `as "member"`, if its C name differs;
/// - `as "expression"`, if a mask or function of the headers reads just these bits of `*p`, or sets them;
/// - `in "member"`, if it is part of a wider member and the headers have neither.
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident[$size:literal] = $origin:ident $c_struct:literal $($truncated:ident)? {
            $(
                $(#[$field_meta:meta])*
                $field:ident: $type:ty = $offset:literal, $width:literal $(as $c:literal)? $(in $holder:literal)?;
            )*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub [u8; $size]);

        impl $name {
            /// All zeroes.
            #[inline(always)]
            pub const fn new() -> Self {
                Self([0; $size])
            }

            $(pastey::paste! {
                $(#[$field_meta])*
                #[doc = concat!("\n\nField of ", $width, " bits at bit ", stringify!($offset), ".")]
                #[inline(always)]
                pub fn $field(&self) -> $type {
                    const { assert!($crate::layout::fits::<$type>($offset, $width, $size)) };
                    $crate::FieldValue::get(&self.0, $offset, $width)
                }

                #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
                #[inline(always)]
                pub fn [<set_ $field>](&mut self, value: $type) -> &mut Self {
                    $crate::FieldValue::put(value, &mut self.0, $offset, $width);
                    self
                }
            })*
        }

        #[cfg(test)]
        inventory::submit!($crate::headers::Declaration::layout::<$name>(
            stringify!($name),
            !stringify!($($truncated)?).is_empty(),
        ));

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl $crate::Layout for $name {
            const SIZE: usize = $size;
            const ORIGIN: $crate::Origin = $crate::Origin::$origin($c_struct);
            const FIELDS: &'static [$crate::Field] = &[$($crate::Field {
                name: stringify!($field),
                c_name: [$($c,)? $($holder,)? stringify!($field)][0],
                exact: stringify!($($holder)?).is_empty(),
                offset: $offset,
                width: $width,
            }),*];

            #[inline(always)]
            fn from_prefix(bytes: &[u8]) -> Self {
                if let Some(whole) = bytes.first_chunk() {
                    return Self(*whole);
                }
                let mut padded = Self::new();
                padded.0[..bytes.len()].copy_from_slice(bytes);
                padded
            }

            #[inline(always)]
            fn as_bytes(&self) -> &[u8] {
                &self.0
            }
        }

        impl $crate::FieldValue for $name {
            #[inline(always)]
            fn get(bytes: &[u8], offset: usize, width: usize) -> Self {
                Self($crate::FieldValue::get(bytes, offset, width))
            }

            #[inline(always)]
            fn put(self, bytes: &mut [u8], offset: usize, width: usize) {
                $crate::FieldValue::put(self.0, bytes, offset, width);
            }

            fn show(self, f: &mut core::fmt::Formatter<'_>, path: $crate::trace::Path<'_>) -> core::fmt::Result {
                $crate::trace::structure(f, path, &self)
            }
        }

        impl $crate::trace::Describe for $name {
            fn fields(&self, _f: &mut core::fmt::Formatter<'_>, _path: $crate::trace::Path<'_>) -> core::fmt::Result {
                $(if self.$field() != Self::new().$field() {
                    $crate::FieldValue::show(self.$field(), _f, _path.join(&stringify!($field)))?;
                })*
                Ok(())
            }

            fn bytes_mut(&mut self) -> &mut [u8] {
                &mut self.0
            }
        }

        /// Shows the fields that are not zero.
        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                let fields = &mut f.debug_struct(stringify!($name));
                $(if self.$field() != Self::new().$field() {
                    fields.field(stringify!($field), &self.$field());
                })*
                fields.finish()
            }
        }
    )*};
}
