//! A real S3 server on loopback, and a proxy before it that can hold, spoil or refuse any request.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt,
    aws::{AmazonS3, AmazonS3Builder},
};
use parking_lot::RwLock;
use tokio_stream::StreamExt;

use super::{RUNTIME, Running, Sandbox, eventually, new_address, text};

pub const KEY_ID: &str = "the-key-id";
pub const SECRET_KEY: &str = "the-secret-key";
pub const PASSPHRASE: &str = "the pass phrase";

pub struct S3 {
    _server: Running,
    pub address: String,
    client: AmazonS3,
    pub files: Sandbox,
}

impl S3 {
    pub fn start() -> Self {
        let s3 = Self::start_with(Sandbox::new(), new_address());
        eventually("the bucket answers", || RUNTIME.block_on(s3.client.list_with_delimiter(None)).is_ok());
        s3
    }

    /// It speaks TLS if `certs` among the files has public.crt and private.key.
    pub fn start_with(files: Sandbox, address: String) -> Self {
        let keys = format!("aws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET_KEY}");
        fs::create_dir_all(files.path("data/bucket")).unwrap();
        fs::write(files.path("keys"), format!("[default]\n{keys}\n")).unwrap();
        fs::write(files.path("passphrase"), format!("{PASSPHRASE}\n")).unwrap();
        let server = Command::new("minio")
            .args(["server", "--quiet", "--certs-dir=certs", "--address", &address, "data"])
            .envs([("MINIO_ROOT_USER", KEY_ID), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")])
            .current_dir(files.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let _server = Running(server.expect("these tests need minio; `make test` installs it"));
        #[allow(deprecated, reason = "the one provider that is built")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_allow_http(true).with_no_system_certificates(true))
            .with_endpoint(format!("http://{address}"))
            .with_bucket_name("bucket")
            .with_access_key_id(KEY_ID)
            .with_secret_access_key(SECRET_KEY);
        eventually("minio listens", || TcpStream::connect(&address).is_ok());
        Self { _server, address, client: client.build().unwrap(), files }
    }

    /// The value of `--store` for the store `far`, with no passphrase, at the server or a proxy.
    pub fn plain_flag(&self, address: &str) -> String {
        format!("far=s3://bucket/berth,endpoint=http://{address},credentialsFile={}", text(&self.files.path("keys")))
    }

    pub fn flag_at(&self, address: &str) -> String {
        format!("{},passphraseFile={}", self.plain_flag(address), text(&self.files.path("passphrase")))
    }

    pub fn flag(&self) -> String {
        self.flag_at(&self.address)
    }

    /// Each key under the prefix, with its size.
    pub fn objects(&self) -> Vec<(String, u64)> {
        let all: Result<Vec<_>, _> = RUNTIME.block_on(self.client.list(Some(&"berth".into())).collect());
        all.unwrap().into_iter().map(|it| (it.location.as_ref()["berth/".len()..].into(), it.size)).collect()
    }

    pub fn size(&self) -> u64 {
        self.objects().iter().map(|(_, size)| size).sum()
    }

    pub fn read(&self, key: &str) -> Vec<u8> {
        let key = format!("berth/{key}").into();
        RUNTIME.block_on(async { self.client.get(&key).await?.bytes().await }).unwrap().into()
    }

    pub fn remove(&self, key: &str) {
        RUNTIME.block_on(self.client.delete(&format!("berth/{key}").into())).unwrap();
    }

    #[track_caller]
    pub fn assert_no_backup_is_left(&self) {
        assert_eq!(self.objects().into_iter().map(|(key, _)| key).collect::<Vec<_>>(), ["store.json"]);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    /// The connection ends before the server hears of it.
    Drop,
    /// The server carries it out.
    LoseAnswer,
    TruncateRequest,
    TruncateAnswer,
    SlowDown,
    /// It is asked about again, until that says otherwise.
    Hold,
    /// Its time is put back by years.
    Backdate,
}

/// Is given a request's first line, such as `PUT /bucket/berth/store.json HTTP/1.1`.
type Rule = Box<dyn Fn(&str) -> Fate + Send + Sync>;

struct Shared {
    rule: RwLock<Rule>,
    /// The bytes of the bodies that have reached the server.
    sent: AtomicU64,
    held: AtomicU64,
    has_ended: AtomicBool,
}

pub struct S3Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

impl S3Proxy {
    pub fn before(s3: &S3) -> Self {
        let (address, server, (sent, held, has_ended)) = (new_address(), s3.address.clone(), Default::default());
        let shared = Arc::new(Shared { rule: RwLock::new(Box::new(|_| Fate::Pass)), sent, held, has_ended });
        let (listener, its) = (TcpListener::bind(&address).unwrap(), shared.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !its.has_ended.load(Relaxed)) {
                let (server, shared) = (server.clone(), its.clone());
                thread::spawn(move || shared.relay(client, &server));
            }
        });
        Self { address, shared }
    }

    pub fn set(&self, rule: impl Fn(&str) -> Fate + Send + Sync + 'static) {
        *self.shared.rule.write() = Box::new(rule);
    }

    /// Gives that fate to the requests that hold all of `words`.
    pub fn give(&self, fate: Fate, words: &'static [&str]) {
        self.set(move |line| if words.iter().all(|word| line.contains(word)) { fate } else { Fate::Pass });
    }

    pub fn heal(&self) {
        self.set(|_| Fate::Pass);
    }

    pub fn await_held(&self) {
        eventually("a request is held", || self.shared.held.load(Relaxed) > 0);
    }

    /// Since the last call.
    pub fn take_sent(&self) -> i64 {
        self.shared.sent.swap(0, Relaxed).cast_signed()
    }
}

impl Drop for S3Proxy {
    fn drop(&mut self) {
        self.set(|_| Fate::Drop);
        self.shared.has_ended.store(true, Relaxed);
        let _ = TcpStream::connect(&self.address);
    }
}

impl Shared {
    fn fate_of(&self, line: &str) -> Fate {
        let mut fate = self.rule.read()(line);
        while fate == Fate::Hold {
            self.held.fetch_add(1, Relaxed);
            thread::sleep(std::time::Duration::from_millis(20));
            self.held.fetch_sub(1, Relaxed);
            fate = self.rule.read()(line);
        }
        fate
    }

    /// One request for each connection.
    fn relay(&self, mut client: TcpStream, server: &str) -> std::io::Result<()> {
        let mut reader = BufReader::new(client.try_clone()?);
        let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let (fate, mut head) = (head.first().map_or(Fate::Drop, |line| self.fate_of(line)), head.join("\r\n"));
        match fate {
            Fate::Drop => return Ok(()),
            Fate::SlowDown => {
                let error = "<Error><Code>SlowDown</Code></Error>";
                let head = format!("HTTP/1.1 503 Slow Down\r\nconnection: close\r\ncontent-length: {}", error.len());
                return write!(client, "{head}\r\n\r\n{error}");
            }
            Fate::TruncateRequest => body.truncate(body.len() / 2),
            Fate::Backdate => head = head.replace("x-amz-date: 20", "x-amz-date: 19"),
            _ => {}
        }
        let (mut server, mut answer) = (TcpStream::connect(server)?, Vec::new());
        server.write_all(&[format!("{head}\r\nconnection: close\r\n\r\n").as_bytes(), &body].concat())?;
        self.sent.fetch_add(body.len() as u64, Relaxed);
        if fate == Fate::TruncateRequest {
            return Ok(());
        }
        server.read_to_end(&mut answer)?;
        let length = match fate {
            Fate::LoseAnswer => 0,
            Fate::TruncateAnswer => answer.len() - answer.len() / 4,
            _ => answer.len(),
        };
        client.write_all(&answer[..length])
    }
}

/// Bytes that do not compress, and that no other seed gives.
pub fn noise(length: i64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    let key = ring::aead::UnboundKey::new(&ring::aead::CHACHA20_POLY1305, &seed.to_le_bytes().repeat(4)).unwrap();
    let (nonce, aad) = (ring::aead::Nonce::assume_unique_for_key([0; 12]), ring::aead::Aad::empty());
    ring::aead::LessSafeKey::new(key).seal_in_place_separate_tag(nonce, aad, &mut bytes).map(|_| bytes).unwrap()
}

/// Writes that durably into a block volume.
pub fn write_noise(device: &Path, offset: i64, length: i64, seed: u64) {
    let file = fs::File::options().write(true).open(device).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &noise(length, seed), offset.unsigned_abs()).unwrap();
    file.sync_all().unwrap();
}
