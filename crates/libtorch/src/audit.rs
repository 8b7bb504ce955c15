//! The ops that may be run again. `tests/test_audit.py` audits each against the installed torch.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

static AUDITED: LazyLock<FxHashSet<(&str, &str)>> = LazyLock::new(|| {
    let lines = include_str!("audited_ops.txt").lines();
    let names = lines.filter_map(|line| line.split('#').next()?.split_whitespace().next());
    names
        .map(|name| name.split_once('.').unwrap_or((name, "")))
        .collect()
});

pub(crate) fn is_audited(name: &str, overload: &str) -> bool {
    AUDITED.contains(&(name, overload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_op_is_audited_one_overload_at_a_time() {
        assert!(is_audited("aten::mm", "") && is_audited("aten::add", "Tensor"));
        assert!(!is_audited("aten::mm", "out") && !is_audited("aten::add", ""));
        assert!(!is_audited("aten::empty", "memory_format"));
    }
}
