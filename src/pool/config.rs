//! The configuration file: pools, the disks they may claim, the nodes they are for, and stores.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use glob::Pattern;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Backend, PoolSpec,
    disk_rule::DiskRule,
    node_patterns::NodePatterns,
    spec::{BadPoolSpec, warning_of_size},
};
use crate::volume::{Bytes, Map, NodeId, Quoted, parse_quantity};

#[derive(Debug, thiserror::Error)]
#[error("{path:?}: {fault}")]
pub struct ConfigError {
    path: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("it is not UTF-8 text; save it as UTF-8")]
    Encoding,
    #[error("it has neither pools nor stores")]
    Empty,
    #[error(transparent)]
    Yaml(#[from] Box<serde_saphyr::Error>),
    #[error("pool {}: {fault}", Quoted(.pool))]
    Pool { pool: String, fault: PoolFault },
}

#[derive(Debug, thiserror::Error)]
enum PoolFault {
    #[error(transparent)]
    Spec(#[from] BadPoolSpec),
    #[error("give either dir, as an absolute path, or lvm")]
    Backend,
    #[error("disks are for lvm pools only")]
    DisksOnDir,
    #[error("a rule with no condition would match every disk; say so with path: /dev/*")]
    EmptyRule,
    #[error("minSize is above maxSize")]
    EmptyRange,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, deserialize_with = "section")]
    pools: Option<Vec<PoolEntry>>,
    #[serde(default, deserialize_with = "section")]
    stores: Option<Vec<BTreeMap<String, Option<String>>>>,
}

#[derive(Deserialize)]
struct PoolEntry {
    name: String,
    dir: Option<String>,
    lvm: Option<String>,
    /// Globs on the node id. Absent is every node.
    #[serde(default, deserialize_with = "given")]
    nodes: Option<NodePatterns>,
    disks: Option<Vec<RuleEntry>>,
    #[serde(flatten)]
    options: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RuleEntry {
    #[serde(default, deserialize_with = "given")]
    path: Option<String>,
    #[serde(default, deserialize_with = "given")]
    model: Option<String>,
    #[serde(default, deserialize_with = "given")]
    serial: Option<String>,
    #[serde(default, deserialize_with = "given")]
    min_size: Option<String>,
    #[serde(default, deserialize_with = "given")]
    max_size: Option<String>,
    #[serde(default, deserialize_with = "given")]
    rotational: Option<bool>,
}

/// `Some` if it is there, even with no entry.
fn section<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<Vec<T>>, D::Error> {
    Ok(Some(Option::deserialize(from)?.unwrap_or_default()))
}

/// A condition with no value is an error: dropping it would widen the rule.
fn given<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    Option::deserialize(from)?.map(Some).ok_or_else(|| serde::de::Error::custom("a condition has no value"))
}

fn bad(key: &str, value: &str, why: impl ToString) -> BadPoolSpec {
    BadPoolSpec::Value { key: key.into(), value: value.into(), why: why.to_string() }
}

fn pattern(key: &str, text: &str) -> Result<Pattern, BadPoolSpec> {
    Pattern::new(text.trim()).map_err(|error| bad(key, text, error.msg))
}

impl RuleEntry {
    fn parse(self, warnings: &mut Vec<String>) -> Result<DiskRule, PoolFault> {
        let warning = |key, text: &Option<String>| {
            let text = text.as_deref()?;
            warning_of_size(key, text, Bytes(parse_quantity(text).ok()?))
        };
        let mistake = warning("minSize", &self.min_size).or(warning("maxSize", &self.max_size));
        warnings.extend(mistake.iter().map(|mistake| format!("{mistake}, so its rule claims no disk")));
        if let Some(path) = self.path.as_ref().filter(|path| !path.trim().starts_with('/')) {
            return Err(bad("path", path, "it must be absolute").into());
        }
        let glob = |key, text: Option<String>| text.map(|text| pattern(key, &text)).transpose();
        let size = |key, text: Option<String>| {
            text.map(|text| parse_quantity(&text).map(Bytes).map_err(|why| bad(key, &text, why))).transpose()
        };
        let rule = DiskRule {
            path: glob("path", self.path)?,
            model: glob("model", self.model)?,
            serial: glob("serial", self.serial)?,
            min_size: size("minSize", self.min_size)?,
            max_size: size("maxSize", self.max_size)?,
            rotational: self.rotational,
            mistake,
        };
        match rule.min_size.zip(rule.max_size) {
            Some((least, most)) if least > most => Err(PoolFault::EmptyRange),
            _ if rule == DiskRule::default() => Err(PoolFault::EmptyRule),
            _ => Ok(rule),
        }
    }
}

impl PoolEntry {
    /// `None` if it is for other nodes. It is checked all the same, so a mistake shows everywhere.
    fn parse(self, node: &NodeId, warnings: &mut Vec<String>) -> Result<Option<PoolSpec>, PoolFault> {
        let (disks, mut of_rules) = (self.disks.unwrap_or_default(), Vec::new());
        let mut backend = match (&self.dir, &self.lvm) {
            (Some(path), None) if path.trim().starts_with('/') => Backend::parse("dir", path.trim())?,
            (None, Some(group)) => Backend::parse("lvm", group.trim())?,
            _ => return Err(PoolFault::Backend),
        };
        match &mut backend {
            Backend::Lvm(group) => {
                group.disks = disks.into_iter().map(|rule| rule.parse(&mut of_rules)).collect::<Result<_, _>>()?
            }
            Backend::Dir(_) if disks.is_empty() => {}
            Backend::Dir(_) => return Err(PoolFault::DisksOnDir),
        }
        let mut spec = PoolSpec::new(self.name.parse().map_err(|_| BadPoolSpec::Name(self.name.clone()))?, backend);
        for (key, value) in &self.options {
            spec.set(key, value.as_str().map_or_else(|| value.to_string(), String::from).trim())?;
        }
        spec.warn(of_rules);
        let Some(nodes) = self.nodes else { return Ok(Some(spec)) };
        let patterns = nodes.0.iter().map(|text| pattern("nodes", text)).collect::<Result<Vec<_>, _>>()?;
        warnings.extend(nodes.warnings(node).into_iter().map(|warning| format!("pool \"{}\": {warning}", spec.name)));
        Ok(patterns.iter().any(|pattern| pattern.matches(node.as_str())).then_some(spec))
    }
}

#[derive(Debug, Default)]
pub struct Config {
    /// This node's. Of several entries with one name, the first that is for this node counts.
    pub pools: Vec<PoolSpec>,
    /// As they are written.
    pub stores: Vec<Map>,
    /// About which nodes get which pools. Each pool has the others.
    pub warnings: Vec<String>,
}

pub fn read_config(path: &Path, node: &NodeId) -> Result<Config, ConfigError> {
    let config = fs::read(path).map_err(Fault::from).and_then(|bytes| parse(&bytes, node));
    config.map_err(|fault| ConfigError { path: path.into(), fault })
}

fn parse(bytes: &[u8], node: &NodeId) -> Result<Config, Fault> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(Fault::Encoding)?;
    let file: File = serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).map_err(Box::new)?;
    if file.pools.is_none() && file.stores.is_none() {
        return Err(Fault::Empty);
    }
    let values =
        |entry: BTreeMap<_, Option<_>>| entry.into_iter().map(|(key, it)| (key, it.unwrap_or_default())).collect();
    let (mut pools, mut warnings) = (Vec::<PoolSpec>::new(), Vec::new());
    for entry in file.pools.unwrap_or_default() {
        let pool = entry.name.clone();
        let spec = entry.parse(node, &mut warnings).map_err(|fault| Fault::Pool { pool, fault })?;
        pools.extend(spec.filter(|spec| pools.iter().all(|earlier| earlier.name != spec.name)));
    }
    Ok(Config { pools, stores: file.stores.into_iter().flatten().map(values).collect(), warnings })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "\
pools:
  - name: fast
    nodes: [db-*]
    lvm: nvme
    overcommit: 1.5
    assumeClean: true
    disks:
      - {serial: 0123, minSize: 1Ti, rotational: false}
  - name: fast
    dir: /mnt/fast
    size: 1073741824
";

    fn pools(text: &str, node: &str) -> Result<Vec<PoolSpec>, String> {
        parse(text.as_bytes(), &node.parse().unwrap()).map(|config| config.pools).map_err(|fault| fault.to_string())
    }

    #[test]
    fn each_node_gets_the_first_entry_that_is_for_it() {
        assert_eq!(pools(SAMPLE, "web-1").unwrap(), ["fast=dir:/mnt/fast,size=1Gi".parse().unwrap()]);
        let mut expected: PoolSpec = "fast=lvm:nvme,overcommit=1.5,assumeClean=true".parse().unwrap();
        let Backend::Lvm(group) = &mut expected.backend else { panic!() };
        let (serial, min_size) = (Pattern::new("0123").ok(), Some(Bytes(1 << 40)));
        group.disks = vec![DiskRule { serial, min_size, rotational: Some(false), ..DiskRule::default() }];
        assert_eq!(pools(SAMPLE, "db-1").unwrap(), [expected]);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        assert_eq!(
            pools(&format!("\u{feff}{}", SAMPLE.replace('\n', " \r\n")), "db-1").unwrap(),
            pools(SAMPLE, "db-1").unwrap()
        );
    }

    #[test]
    fn a_mistake_is_named_on_every_node_and_never_widens_a_rule() {
        for (right, wrong, cause) in [
            ("serial", "serail", "serail"),
            ("0123", "", "no value"),
            ("serial: 0123, minSize: 1Ti, rotational: false", "", "every disk"),
            ("1Ti", "1TB", "did you mean \"T\""),
            ("1Ti", "1Ti, maxSize: 1Gi", "above maxSize"),
            ("overcommit", "overcomit", "did you mean \"overcommit\""),
            ("[db-*]", "", "no value"),
            ("nodes", "node", "\"node\" is unknown"),
            ("lvm: nvme", "dir: /mnt", "lvm pools only"),
            ("/mnt/fast", "fast", "absolute"),
        ] {
            let message = pools(&SAMPLE.replace(right, wrong), "web-1").unwrap_err();
            assert!(message.contains(cause), "{wrong}: {message}");
        }
    }
}
