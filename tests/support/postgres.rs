//! A real PostgreSQL, which listens only on a socket in its own directory.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use super::{Sandbox, run, text};

pub struct Postgres(String);

/// Lets PostgreSQL's user reach the mounts in it.
pub fn open_to_postgres(sandbox: &Sandbox) {
    fs::set_permissions(sandbox.path(""), fs::Permissions::from_mode(0o711)).unwrap();
}

impl Postgres {
    /// With pgbench's tables at this scale. `settings` are lines of its configuration.
    pub fn create(dir: &Path, scale: u32, settings: &str) -> Self {
        let postgres = Self(text(&dir.join("postgres")).into());
        run("install", &["-d", "-o", "nobody", &postgres.0]);
        postgres.run("initdb", &["-U", "bench", "-D", ".", "--no-sync", "--locale=C"]);
        let own = "listen_addresses=''\nunix_socket_directories='/proc/self/cwd'\n";
        fs::write(dir.join("postgres/postgresql.auto.conf"), format!("{own}{settings}")).unwrap();
        run("sync", &["-f", text(dir)]);
        postgres.start().run("pgbench", &["-i", "-s", &scale.to_string()]);
        postgres
    }

    /// One that was running elsewhere.
    pub fn recover(dir: &Path) -> Self {
        // The process that they name is not this server's, but here it may exist.
        for lock in ["postmaster.pid", ".s.PGSQL.5432.lock"] {
            let _ = fs::remove_file(dir.join("postgres").join(lock));
        }
        let postgres = Self(text(&dir.join("postgres")).into());
        postgres.start();
        postgres
    }

    fn start(&self) -> &Self {
        self.run("pg_ctl", &["-D", ".", "-l", "log", "start"]);
        self
    }

    pub fn try_run(&self, program: &str, args: &[&str]) -> Output {
        let program = glob::glob(&format!("/usr/lib/postgresql/*/bin/{program}")).unwrap().last();
        let program = program.expect("these tests need PostgreSQL; `make test` installs it").unwrap();
        let mut command = Command::new("setpriv");
        command
            .args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"])
            .arg(program)
            .args(args)
            .current_dir(&self.0);
        command.envs([("PGHOST", "/proc/self/cwd"), ("PGUSER", "bench"), ("PGDATABASE", "postgres")]).output().unwrap()
    }

    #[track_caller]
    pub fn run(&self, program: &str, args: &[&str]) -> String {
        let output = self.try_run(program, args);
        assert!(output.status.success(), "{program}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.run("psql", &["-AtX", "-v", "ON_ERROR_STOP=1", "-c", sql])
    }

    pub fn transactions_per_second(&self, seconds: u32) -> f64 {
        let report = self.run("pgbench", &["-n", "-c", "8", "-j", "2", "-T", &seconds.to_string()]);
        report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok()).unwrap()
    }

    /// As in a crash: nothing is flushed.
    pub fn stop(&self) {
        self.try_run("pg_ctl", &["-D", ".", "-m", "immediate", "stop"]);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
