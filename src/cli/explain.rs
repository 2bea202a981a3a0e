//! `snigate explain`

use super::failure::{Failure, print};
use super::flags::RunFlags;
use crate::model::hostname::Hostname;
use crate::protocol::{AlpnList, Hello};
use crate::route::{Explanation, Index, choose_ingress};

#[derive(clap::Args)]
pub struct ExplainFlags {
    /// The hello's server name; leave it out for a hello without one
    #[arg(value_parser = Hostname::parse)]
    host: Option<Hostname>,

    /// The ALPN ids that the hello offers
    #[arg(long, env = "SNIGATE_ALPN", value_name = "ID,ID", value_delimiter = ',')]
    alpn: Vec<String>,

    /// The ingress that the hello arrives on [default: the sole one, or `default`]
    #[arg(long, env = "SNIGATE_INGRESS", value_name = "NAME")]
    ingress: Option<String>,

    /// Print JSON
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    run: RunFlags,
}

pub fn run(flags: ExplainFlags) -> Result<(), Failure> {
    let resolved = flags.run.load_offline(flags.run.strict).map_err(|refusal| Failure(refusal.0))?;
    let routing = &resolved.history.routing;
    let ingress = choose_ingress(routing, flags.ingress.as_deref())
        .map_err(|error| Failure::new(error.to_string(), "choose one with `--ingress NAME`"))?;
    let hello = Hello {
        name: flags.host,
        alpn: AlpnList::from_ids(flags.alpn.iter().map(|id| id.trim().as_bytes())),
    };
    let explanation =
        Explanation::new(routing, &resolved.endpoints, ingress, &Index::build(routing)[ingress], &hello);
    if flags.json {
        print(serde_json::to_string_pretty(&explanation).map_err(Failure::system("write JSON"))? + "\n");
    } else {
        print(&explanation);
    }
    if explanation.is_match() { Ok(()) } else { Err(Failure::default()) }
}
