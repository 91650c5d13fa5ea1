//! Finding a coordinator on the local network, by mDNS.
//!
//! An announcement has a random name and a MAC of that name under a key from the token. It tells
//! members which coordinator to dial, and outsiders only that there is one. Trust still comes from
//! the TLS handshake, since anyone can repeat an announcement.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mdns_sd::{IfKind, ResolvedService, ServiceDaemon, ServiceEvent, ServiceInfo};
use ring::hmac;
use tokio::time::{Instant, timeout_at};

use crate::token::hex;
use crate::{Credentials, Token};

const SERVICE: &str = "_coli._tcp.local.";
const PROOF: &str = "proof";
/// Time for the first query and its repetition after a second.
const SEARCH: Duration = Duration::from_millis(2500);
/// How long a search goes on after its first find, for the coordinator's other addresses.
const LINGER: Duration = Duration::from_millis(150);
/// Bounds the time that repeated announcements can make a worker spend on dialling.
const MOST_ADDRESSES: usize = 16;

/// The mDNS thread, which stops when this is dropped.
struct Daemon(ServiceDaemon);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.shutdown().ok();
    }
}

/// A coordinator is announced for as long as this lives.
pub struct Announcement {
    _daemon: Daemon,
}

fn proof(credentials: &Credentials, full_name: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &credentials.announcement_key);
    hex(&hmac::sign(&key, full_name.as_bytes()).as_ref()[..16])
}

/// The interfaces on which a listener at this address can be reached from other machines.
fn interfaces(listening: IpAddr) -> Option<IfKind> {
    match listening.to_canonical() {
        ip if ip.is_loopback() => None,
        IpAddr::V4(ip) if ip.is_unspecified() => Some(IfKind::IPv4),
        IpAddr::V6(ip) if ip.is_unspecified() => Some(IfKind::All),
        ip => Some(IfKind::Addr(ip)),
    }
}

fn describe(listening: SocketAddr, credentials: &Credentials) -> Result<ServiceInfo> {
    let name = format!("coli-{}", &Token::generate()?[..16]);
    let properties = [(PROOF, proof(credentials, &format!("{name}.{SERVICE}")))];
    let (host, ip, port) =
        (format!("{name}.local."), listening.ip().to_canonical(), listening.port());
    let mut service = match ip.is_unspecified() {
        true => {
            ServiceInfo::new(SERVICE, &name, &host, (), port, &properties[..])?.enable_addr_auto()
        }
        false => ServiceInfo::new(SERVICE, &name, &host, ip, port, &properties[..])?,
    };
    // A random name needs no check that it is free.
    service.set_requires_probe(false);
    Ok(service)
}

/// Announces a listener on the networks where it listens. On loopback there are none.
pub fn announce(listening: SocketAddr, credentials: &Credentials) -> Result<Option<Announcement>> {
    let Some(interfaces) = interfaces(listening.ip()) else { return Ok(None) };
    let daemon = Daemon(ServiceDaemon::new()?);
    daemon.0.disable_interface(IfKind::All)?;
    daemon.0.enable_interface(interfaces)?;
    daemon.0.disable_interface(vec![IfKind::LoopbackV4, IfKind::LoopbackV6])?;
    daemon.0.register(describe(listening, credentials)?)?;
    Ok(Some(Announcement { _daemon: daemon }))
}

/// What a search has heard.
#[derive(Default)]
struct Heard {
    /// IPv4 sorts first.
    addresses: BTreeSet<SocketAddr>,
    /// The names of coordinators with other tokens.
    strangers: HashSet<String>,
}

impl Heard {
    fn note(&mut self, service: &ResolvedService, credentials: &Credentials) {
        if service.get_property_val_str(PROOF) != Some(&proof(credentials, &service.fullname)) {
            self.strangers.insert(service.fullname.clone());
            return;
        }
        for ip in service.get_addresses() {
            let mut address = SocketAddr::new(ip.to_ip_addr(), service.port);
            if let (SocketAddr::V6(address), mdns_sd::ScopedIp::V6(ip)) = (&mut address, ip)
                && address.ip().is_unicast_link_local()
            {
                address.set_scope_id(ip.scope_id().index);
            }
            self.addresses.insert(address);
        }
    }

    fn into_addresses(self) -> Result<Vec<SocketAddr>> {
        if !self.addresses.is_empty() {
            return Ok(self.addresses.into_iter().take(MOST_ADDRESSES).collect());
        }
        let outcome = match self.strangers.len() {
            0 => "nobody answered".into(),
            count => format!("{count} answered, but with another cluster token"),
        };
        bail!("asked by mDNS for {SERVICE} on every interface, and {outcome}")
    }
}

/// The addresses at which a coordinator with this token is announced. Finding none is an error
/// that says what was tried.
pub(crate) async fn search(credentials: &Credentials) -> Result<Vec<SocketAddr>> {
    let daemon = Daemon(ServiceDaemon::new().context("cannot use mDNS")?);
    let events = daemon.0.browse(SERVICE).context("cannot use mDNS")?;
    let (mut heard, mut deadline) = (Heard::default(), Instant::now() + SEARCH);
    while Instant::now() < deadline {
        match timeout_at(deadline, events.recv_async()).await {
            Ok(Ok(ServiceEvent::ServiceResolved(service))) => heard.note(&service, credentials),
            Ok(Ok(_)) => {}
            _ => break,
        }
        if !heard.addresses.is_empty() {
            deadline = deadline.min(Instant::now() + LINGER);
        }
    }
    heard.into_addresses()
}

/// These open no socket. The system tests announce and search, inside network namespaces.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_on_loopback_is_announced_nowhere() {
        let on = |ip: &str| interfaces(ip.parse().unwrap());
        assert!(
            ["127.0.0.1", "127.3.0.1", "::1", "::ffff:127.0.0.1"]
                .map(on)
                .iter()
                .all(Option::is_none)
        );
        assert!(matches!(on("0.0.0.0"), Some(IfKind::IPv4)));
        assert!(matches!(on("192.0.2.7"), Some(IfKind::Addr(_))));
    }

    #[test]
    fn only_the_same_token_recognises_an_announcement_and_no_two_are_alike() {
        let [ours, theirs] = ["a", "b"]
            .map(|letter| Credentials::new(&Token::new(&letter.repeat(32)).unwrap()).unwrap());
        let address: SocketAddr = "192.0.2.7:9100".parse().unwrap();
        let [first, second] =
            [(); 2].map(|()| describe(address, &ours).unwrap().as_resolved_service());
        assert_ne!(first.get_property_val_str(PROOF), second.get_property_val_str(PROOF));
        let search = |credentials| {
            let mut heard = Heard::default();
            heard.note(&first, credentials);
            heard.into_addresses()
        };
        assert_eq!(search(&ours).unwrap(), [address]);
        assert!(search(&theirs).unwrap_err().to_string().contains("1 answered, but with another"));
    }
}
