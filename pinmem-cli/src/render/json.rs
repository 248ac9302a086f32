//! JSON reports.

use serde::Serialize;

use crate::os::run::Run;
use crate::terminal::text::is_terminal_control;

#[derive(Serialize)]
struct Document<'a, R> {
    schema: u32,
    run: Run,
    #[serde(flatten)]
    report: &'a R,
}

pub(super) fn document(report: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(&Document {
        schema: 1,
        run: Run::now(),
        report,
    })?;
    // JSON allows some characters in a string that a terminal would act on, so those are escaped
    // too.
    let mut safe = String::with_capacity(json.len() + 1);
    for c in json.chars().chain(['\n']) {
        if c != '\n' && is_terminal_control(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    Ok(safe)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn outside_text_is_kept_exactly_yet_is_inert() {
        let name = "a\"\n\x1b\x7f\u{9b}\u{202e}";
        let text = super::document(&json!({ "name": name })).unwrap();
        assert!(
            text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
            "{text}"
        );
        let back: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            back,
            json!({ "schema": 1, "run": back["run"], "name": name })
        );
    }
}
