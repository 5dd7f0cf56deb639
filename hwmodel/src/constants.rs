//! The `constants!` macro, which ties each number to the C expression that confirms it.

/// Declares `pub const NAME: Type = value => Origin "C expression";`. See [`Origin`](crate::Origin).
macro_rules! constants {
    ($($(#[$meta:meta])* pub const $name:ident: $type:ty = $value:expr => $origin:ident $c:literal;)*) => {$(
        $(#[$meta])*
        pub const $name: $type = $value;

        #[cfg(test)]
        inventory::submit!($crate::headers::Declaration::Constant {
            file: file!(),
            name: stringify!($name),
            origin: $crate::Origin::$origin($c),
            value: || $crate::headers::Number::number($name),
        });
    )*};
}
