//! Enums whose variants are words in logs and metrics.

/// Declares an enum from one list of variants and their words, which gives `ALL`, `as_str` and the JSON form.
/// The words are released, so a variant may be renamed and its word may not.
macro_rules! label_enum {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            /// In the order of the discriminants.
            pub const ALL: [Self; [$($word),+].len()] = [$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                [$($word),+][self as usize]
            }
        }
    };
}
pub(crate) use label_enum;
