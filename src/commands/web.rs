//! `coli web`: `coli serve`, with the dashboard opened while the model is still loading.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;

use super::serve;

#[derive(clap::Args)]
pub struct Args {
    /// Only log the dashboard's address
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    serve: serve::Args,
}

pub fn run(args: Args) -> Result<()> {
    serve::run_with(args.serve, |address| {
        let url = url(address);
        tracing::info!("the dashboard is at {url}");
        if !args.no_browser {
            // Some launchers return only when the browser closes.
            std::thread::spawn(move || {
                if let Err(error) = open::that(&url) {
                    tracing::warn!("cannot start a browser ({error}); open {url} yourself");
                }
            });
        }
    })
}

/// Browsers refuse the address that stands for every interface.
fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        let is_v4 = address.is_ipv4();
        address.set_ip(if is_v4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}/")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wildcard_bind_is_opened_on_loopback() {
        let url = |address: &str| super::url(address.parse().unwrap());
        assert_eq!(url("0.0.0.0:8000"), "http://127.0.0.1:8000/");
        assert_eq!(url("[::]:1"), "http://[::1]:1/");
        assert_eq!(url("192.0.2.7:80"), "http://192.0.2.7:80/");
    }
}
