//! Mutual TLS 1.3 from the token.
//!
//! Every member derives the same Ed25519 certificate authority and trusts nothing else, so the
//! ordinary certificate checks prove that a peer knows the token.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{AlertDescription, ClientConfig, RootCertStore, ServerConfig};

use crate::{Refused, Token};

/// The name in every certificate. Addresses play no part in trust.
pub(crate) const PEER_NAME: &str = "cluster.coli.invalid";

/// The alerts with which TLS rejects a certificate from another authority.
pub(crate) const CERTIFICATE_ALERTS: [AlertDescription; 3] =
    [AlertDescription::DecryptError, AlertDescription::BadCertificate, AlertDescription::UnknownCA];

/// The PKCS #8 wrapping of an Ed25519 seed (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// One process's proof that it knows the token.
#[derive(Clone)]
pub struct Credentials {
    client: ClientConfig,
    server: ServerConfig,
    /// The same after a restart, so that a new coordinator can reset the old one's connections.
    pub(crate) quic_reset_key: [u8; 32],
    pub(crate) announcement_key: [u8; 32],
}

impl Credentials {
    pub fn new(token: &Token) -> Result<Self> {
        let (authority, certificate, key) = issue(token)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority)?;
        let roots = Arc::new(roots);
        let provider = provider();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        Ok(Self {
            client,
            server,
            quic_reset_key: token.derive("quic reset"),
            announcement_key: token.derive("announcement"),
        })
    }

    pub(crate) fn client(&self, alpn: &[u8]) -> Arc<ClientConfig> {
        let mut config = self.client.clone();
        config.alpn_protocols = vec![alpn.to_vec()];
        Arc::new(config)
    }

    pub(crate) fn server(&self, alpn: &[u8]) -> Arc<ServerConfig> {
        let mut config = self.server.clone();
        config.alpn_protocols = vec![alpn.to_vec()];
        Arc::new(config)
    }
}

#[allow(
    deprecated,
    reason = "the post-quantum provider needs CMake; ring builds with a C compiler"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The authority's certificate, and a fresh certificate and key signed by it.
fn issue(
    token: &Token,
) -> Result<(CertificateDer<'static>, CertificateDer<'static>, PrivateKeyDer<'static>)> {
    let pkcs8 = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &token.derive("authority")].concat());
    let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8, &PKCS_ED25519)?;
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "coli cluster authority");
    let root = authority.self_signed(&authority_key)?;

    let key = KeyPair::generate_for(&PKCS_ED25519)?;
    let certificate = CertificateParams::new([PEER_NAME.to_owned()])?
        .signed_by(&key, &Issuer::new(authority, authority_key))?;
    Ok((root.into(), certificate.into(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
}

/// Releases may derive their keys differently, which looks the same as another token.
const WRONG_TOKEN: &str = "the two ends have different cluster tokens; give every machine the same \
                           COLI_CLUSTER_TOKEN and the same release of coli";

pub(crate) fn wrong_token() -> anyhow::Error {
    Refused(WRONG_TOKEN.into()).into()
}

/// Whether the peer failed to prove the token, unlike a member that has refused us.
pub(crate) fn is_wrong_token(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| refused.0 == WRONG_TOKEN)
}

#[cfg(test)]
impl Credentials {
    /// Trusts the coordinator, as a stranger might, but has no certificate to show.
    pub(crate) fn anonymous(token: &Token) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(issue(token).unwrap().0).unwrap();
        let provider = provider();
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { client, ..Self::new(token).unwrap() }
    }
}
