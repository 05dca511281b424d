//! One file to another through rustls on loopback, with no framing and no checks.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    thread,
    time::Instant,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

const STEP: usize = 1 << 20;

fn pour(from: &mut impl Read, to: &mut impl Write, steps: u64) {
    let mut room = vec![0; STEP + 4096];
    let start = room.as_ptr().align_offset(4096);
    for _ in 0..steps {
        from.read_exact(&mut room[start..start + STEP])
            .and_then(|()| to.write_all(&room[start..start + STEP]))
            .unwrap();
    }
    to.flush().unwrap();
}

/// With direct I/O and a flush, as Berth does it. Returns the time in ms.
pub fn copy(tls: &Path, from: &Path, to: &Path) -> f64 {
    let certificate = |name| CertificateDer::from_pem_file(tls.join(name)).unwrap();
    let (mut roots, key) = (RootCertStore::empty(), PrivateKeyDer::from_pem_file(tls.join("tls.key")).unwrap());
    roots.add(certificate("ca.crt")).unwrap();
    #[allow(deprecated, reason = "it is the provider that Berth uses")]
    let (provider, tls13) = (Arc::new(rustls::crypto::ring::default_provider()), [&rustls::version::TLS13]);
    let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&tls13).unwrap();
    let server = server.with_no_client_auth().with_single_cert(vec![certificate("tls.crt")], key).unwrap();
    let client = ClientConfig::builder_with_provider(provider).with_protocol_versions(&tls13).unwrap();
    let client = client.with_root_certificates(roots).with_no_client_auth();
    let open = |path, is_new| {
        File::options().read(true).write(is_new).create(is_new).custom_flags(nix::libc::O_DIRECT).open(path).unwrap()
    };
    let (listener, steps) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), fs::metadata(from).unwrap().len() / STEP as u64);

    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut stream =
                StreamOwned::new(ServerConnection::new(Arc::new(server)).unwrap(), listener.accept().unwrap().0);
            pour(&mut open(from, false), &mut stream, steps);
        });
        let connection = ClientConnection::new(Arc::new(client), "node.berth.csi.local".try_into().unwrap()).unwrap();
        let (socket, mut file) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), open(to, true));
        pour(&mut StreamOwned::new(connection, socket), &mut file, steps);
        file.sync_all().unwrap();
    });
    let time = crate::measure::milliseconds(start);
    fs::remove_file(to).unwrap();
    time
}
