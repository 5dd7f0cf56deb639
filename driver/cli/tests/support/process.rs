//! Runs the subcommand that the test file is named for, on a fabric of the test's own, with a deadline on everything.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

const SUBCOMMAND: &str = env!("CARGO_CRATE_NAME");
const DEADLINE: Duration = Duration::from_secs(240);

pub struct Fabric(String);

impl Fabric {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(format!("cli{}x{}x", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn start(&self, arguments: &str) -> Running {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
        command.arg(SUBCOMMAND).args(arguments.split_whitespace());
        command.env("BAREVERBS_FABRIC", &self.0).env_remove("BAREVERBS_DEVICE").env_remove("BAREVERBS_LOG");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Running { child, lines, stderr: String::new(), arguments: arguments.to_owned() }
    }

    pub fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).end()
    }

    /// Starts a server, and returns it with its address.
    pub fn listen(&self, arguments: &str) -> (Running, String) {
        let mut server = self.start(&format!("--listen 127.0.0.1:0 {arguments}"));
        let address = server.wait_for("listening on ");
        (server, address)
    }

    /// What the fabric has in shared memory.
    pub fn files(&self) -> Vec<String> {
        let list =
            |directory| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = list(PathBuf::from("/dev/shm")).flat_map(|path| list(path.clone()).chain([path]));
        paths.map(|path| path.display().to_string()).filter(|path| path.contains(&self.0)).collect()
    }
}

pub struct Running {
    child: Child,
    lines: Receiver<String>,
    stderr: String,
    arguments: String,
}

impl Running {
    /// Waits for a line on stderr that holds `text`, and returns what follows that.
    pub fn wait_for(&mut self, text: &str) -> String {
        let started = Instant::now();
        loop {
            let Some(line) = self.next_line(started) else { panic!("no {text:?} in:\n{}", self.stderr) };
            if let Some((_, rest)) = line.split_once(text) {
                return rest.to_owned();
            }
        }
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
    }

    /// Waits for the end of stderr, which a peer process that lived on would hold open.
    pub fn end(mut self) -> Ended {
        let started = Instant::now();
        while self.next_line(started).is_some() {}
        let mut stdout = String::new();
        self.child.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
        let code = self.child.wait().unwrap().code();
        Ended { code, stdout, stderr: self.stderr.clone(), arguments: self.arguments.clone() }
    }

    fn next_line(&mut self, started: Instant) -> Option<String> {
        match self.lines.recv_timeout(DEADLINE.saturating_sub(started.elapsed())) {
            Err(RecvTimeoutError::Timeout) => {
                panic!("`{SUBCOMMAND} {}` hangs:\n{}", self.arguments, self.stderr)
            }
            line => line.ok().inspect(|line| self.stderr += &format!("{line}\n")),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ended {
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    arguments: String,
}

impl Ended {
    /// Checks the exit code, and that stderr holds `text` in any letter case.
    #[track_caller]
    pub fn expect(self, code: i32, text: &str) -> Self {
        let Self { arguments, stdout, stderr, .. } = &self;
        let as_expected = self.code == Some(code) && stderr.to_lowercase().contains(&text.to_lowercase());
        assert!(
            as_expected,
            "`{SUBCOMMAND} {arguments}` gave {:?}, not {code} and {text:?}:\n{stdout}{stderr}",
            self.code
        );
        self
    }

    pub fn reports(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The one report of a run that succeeded.
    #[track_caller]
    pub fn report(self) -> Value {
        let [report] = self.expect(0, "").reports().try_into().unwrap();
        report
    }
}
