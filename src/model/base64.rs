//! Bytes as text, for `#[serde(with)]`.

use data_encoding::BASE64;
use serde::{Deserialize, Deserializer, Serializer, de};

pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64.encode(bytes))
}

pub fn deserialize<'de, D: Deserializer<'de>, T: From<Vec<u8>>>(deserializer: D) -> Result<T, D::Error> {
    BASE64.decode(String::deserialize(deserializer)?.as_bytes()).map(T::from).map_err(de::Error::custom)
}
