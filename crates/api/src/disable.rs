//! `EBBTIDE_DISABLE`, which makes every session do nothing.

use std::sync::Once;

use crate::Error;

/// Whether a session that is made now should do nothing.
pub(crate) fn is_requested() -> Result<bool, Error> {
    static ANNOUNCED: Once = Once::new();
    let value = std::env::var_os("EBBTIDE_DISABLE").unwrap_or_default();
    let is_requested = parse(&value.to_string_lossy())?;
    if is_requested {
        ANNOUNCED.call_once(|| {
            tracing::warn!("EBBTIDE_DISABLE is set, so sessions do nothing and hold no budget");
        });
    }
    Ok(is_requested)
}

fn parse(value: &str) -> Result<bool, Error> {
    // An env file often keeps its quotes.
    match &*value.trim().trim_matches(['"', '\'']).to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::BadDisable(value.into())),
    }
}
