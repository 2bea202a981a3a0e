//! What lies between the gateway and everything else. Made inside the sandbox, and gone with it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

/// Two taps joined by a filter that delays by 4 to 6 ms each way, and so reorders. One then moves to the gateway's
/// namespace, and each side drops 1% of what arrives.
const LOSSY: &str = r#"
await() {
    for _ in $(seq 300); do eval "$1" && return; sleep 0.1; done
    echo "gave up waiting for: $1"; exit 1
}
for tool in nft vde_switch wirefilter nsenter; do
    command -v $tool >/dev/null || { echo "$tool isn't installed"; exit 1; }
done
unshare --net sleep infinity &
holder=$!
echo $holder > holder
await '[ "$(readlink /proc/$holder/ns/net)" != "$(readlink /proc/self/ns/net)" ]'
for tap in near far; do ip tuntap add $tap mode tap; ip link set $tap mtu 1500 up; done
vde_switch --daemon --hub --tap near --sock "$PWD/hub"
await '[ -S hub/ctl ]'
sleep infinity | wirefilter -v "$PWD/hub:tap://far" -d 5+1 --nofifo &
await 'ip link show far | grep -q LOWER_UP'
ip link set far netns $holder
inside="nsenter --target $holder --net"
ip address add 10.0.0.1/24 dev near
$inside ip address add 10.0.0.2/24 dev far
$inside ip link set far up
$inside ip link set lo up
loss='add table ip loss
add chain ip loss input { type filter hook input priority 0; }
add rule ip loss input iifname != "lo" numgen random mod 100 < 1 drop'
echo "$loss" | nft -f -
echo "$loss" | $inside nft -f -
"#;

pub struct Network {
    /// Where the clients, the backends and the nameserver are.
    pub near: Ipv4Addr,
    pub gateway: Ipv4Addr,
    /// A process in the gateway's namespace, if it has its own.
    holder: Option<String>,
}

impl Network {
    pub fn make(folder: &Path, lossy: bool) -> Result<Self> {
        shell(folder, "ip link set lo up")?;
        if !lossy {
            return Ok(Self { near: Ipv4Addr::LOCALHOST, gateway: Ipv4Addr::LOCALHOST, holder: None });
        }
        shell(folder, LOSSY)?;
        let holder = fs::read_to_string(folder.join("holder"))?.trim().to_owned();
        Ok(Self { near: [10, 0, 0, 1].into(), gateway: [10, 0, 0, 2].into(), holder: Some(holder) })
    }

    /// A command that runs `program` on the gateway's side.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some(holder) = &self.holder else { return Command::new(program) };
        let mut command = Command::new("nsenter");
        command.args(["--target", holder, "--net"]).arg(program);
        command
    }
}

/// The segments that clients and backends have had to send again, which shows that loss was real.
pub fn retransmissions() -> Option<u64> {
    let text = fs::read_to_string("/proc/net/snmp").ok()?;
    let mut rows = text.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    rows.next()?.zip(rows.next()?).find(|(name, _)| *name == "RetransSegs")?.1.parse().ok()
}

fn shell(folder: &Path, script: &str) -> Result<()> {
    // A file, since what the script leaves running would hold a pipe open.
    let path = folder.join("network.log");
    let log = File::create(&path)?;
    let mut shell = Command::new("sh");
    shell.arg("-ec").arg(format!("PATH=$PATH:/usr/sbin:/sbin\n{script}")).current_dir(folder);
    let status = shell.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?;
    ensure!(status.success(), "can't set up the network: {}", fs::read_to_string(path)?.trim());
    Ok(())
}
