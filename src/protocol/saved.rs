//! A first flight as it passes to the next process in an upgrade, where the readers start again from its bytes.

use serde::{Deserialize, Serialize};

use super::first_flight::{FirstFlight, FlightStage};

#[derive(Serialize, Deserialize)]
pub struct SavedFlight {
    stage: SavedStage,
    after_header: SavedStage,
    #[serde(with = "crate::model::base64")]
    received: Vec<u8>,
    ssl_requested: bool,
}

#[derive(Serialize, Deserialize)]
enum SavedStage {
    ProxyHeader,
    Preamble { gss_declined: bool },
    Hello,
    Head,
}

impl SavedFlight {
    pub fn awaits_proxy_header(&self) -> bool {
        matches!(self.stage, SavedStage::ProxyHeader)
    }
}

impl FirstFlight {
    pub fn save(&self) -> SavedFlight {
        let [stage, after_header] = [self.stage, self.after_header].map(|stage| match stage {
            FlightStage::ProxyHeader => SavedStage::ProxyHeader,
            FlightStage::Preamble { gss_declined } => SavedStage::Preamble { gss_declined },
            FlightStage::Hello => SavedStage::Hello,
            FlightStage::Head => SavedStage::Head,
        });
        SavedFlight {
            stage,
            after_header,
            received: self.received.clone(),
            ssl_requested: self.ssl_requested,
        }
    }
}

impl From<SavedFlight> for FirstFlight {
    fn from(SavedFlight { stage, after_header, received, ssl_requested }: SavedFlight) -> Self {
        let [stage, after_header] = [stage, after_header].map(|stage| match stage {
            SavedStage::ProxyHeader => FlightStage::ProxyHeader,
            SavedStage::Preamble { gss_declined } => FlightStage::Preamble { gss_declined },
            SavedStage::Hello => FlightStage::Hello,
            SavedStage::Head => FlightStage::Head,
        });
        Self { stage, received, ssl_requested, ..Self::with(false, after_header) }
    }
}
