//! How fast a client may connect.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::duration;

const SECOND: Duration = Duration::from_secs(1);
/// Time is counted in microseconds, and an upgrade or a restart forgets every count. So neither a shorter window nor a
/// longer one could be kept to.
const WINDOWS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);

/// A count in each window, all of which may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub count: u32,
    pub window: Duration,
}

impl Rate {
    pub fn per_second(count: u32) -> Self {
        Self { count, window: SECOND }
    }
}

/// Reads `400/10s`.
impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "write a count from 1 to 4294967295 and a duration, as in `400/10s` or `10/1s`";
        let (count, window) = text.split_once('/').ok_or(FORM)?;
        let count = count.parse().ok().filter(|count| *count > 0).ok_or(FORM)?;
        let window = duration::parse(window).or(Err(FORM))?;
        WINDOWS
            .contains(&window)
            .then_some(Self { count, window })
            .ok_or("write a duration from `1ms` to `24h`")
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.window {
            SECOND => self.count.fmt(f),
            window => write!(f, "{}/{}", self.count, duration::format(window)),
        }
    }
}

/// A count in a second is a number, and any other rate is text.
impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.window == SECOND {
            serializer.serialize_u32(self.count)
        } else {
            serializer.collect_str(self)
        }
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Form {
            Number(u32),
            Text(String),
        }
        match Form::deserialize(deserializer)? {
            Form::Number(count) => Ok(Self::per_second(count)),
            Form::Text(text) => text.parse().map_err(D::Error::custom),
        }
    }
}
