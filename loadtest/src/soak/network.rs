//! What lies between the gateway and everything else. Made inside the sandbox, and gone with it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const PATH: &str = "PATH=$PATH:/usr/sbin:/sbin";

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

/// Conntrack sees nothing of an offloaded connection, so with this timeout it forgets every long stream.
const FIREWALL: &str = r#"
nft -f - <<RULES
add table ip firewall
add counter ip firewall invalid
add chain ip firewall input { type filter hook input priority 1; }
add chain ip firewall output { type filter hook output priority 1; }
add rule ip firewall input ct state invalid counter name invalid drop
add rule ip firewall output ct state invalid counter name invalid drop
RULES
echo 5 > /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established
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

    /// Puts a stateful firewall on the gateway's side, which must have a namespace of its own.
    pub fn raise_firewall(&self) -> Result<()> {
        self.script(FIREWALL).map(drop).context("can't set up the firewall")
    }

    /// How many packets that firewall has dropped.
    pub fn dropped_by_firewall(&self) -> Result<u64> {
        let listing = self.script("nft list counter ip firewall invalid")?;
        let count = listing.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        Ok(count.context("the firewall has no counter")?.parse()?)
    }

    /// A command that runs `program` on the gateway's side.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some(holder) = &self.holder else { return Command::new(program) };
        let mut command = Command::new("nsenter");
        command.args(["--target", holder, "--net"]).arg(program);
        command
    }

    /// Runs `script` on the gateway's side, and gives what it has printed.
    fn script(&self, script: &str) -> Result<String> {
        let output = self.command("sh").arg("-ec").arg(format!("{PATH}\n{script}")).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8(output.stdout)?)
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
    shell.arg("-ec").arg(format!("{PATH}\n{script}")).current_dir(folder);
    let status = shell.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?;
    ensure!(status.success(), "can't set up the network: {}", fs::read_to_string(path)?.trim());
    Ok(())
}
