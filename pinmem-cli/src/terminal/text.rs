//! Text that is safe to show on a terminal.

use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};

/// Whether a character can move the cursor, start an escape sequence or reorder a line.
pub(crate) fn is_terminal_control(c: char) -> bool {
    c.is_control()
        || matches!(
            c,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{fffe}' | '\u{ffff}'
        )
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out control characters, so that a device name or a path stays one line of text.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_terminal_control(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Emphasis. Colour may be off, so a tone must never carry a meaning that the words lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tone {
    Good,
    Warn,
    Bad,
    Strong,
    Dim,
    Accent,
}

/// One line of escaped text, with colours that are stripped on output where they are unwanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Text(String);

impl Text {
    pub fn new(text: impl Display) -> Self {
        Self(escape(&text.to_string()))
    }

    pub fn tone(self, tone: Tone) -> Self {
        if self.0.is_empty() {
            return self;
        }
        let style = match tone {
            Tone::Good => AnsiColor::Green.on_default(),
            Tone::Warn => AnsiColor::Yellow.on_default().bold(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
            Tone::Strong => Style::new().bold(),
            Tone::Dim => Style::new().dimmed(),
            Tone::Accent => AnsiColor::Cyan.on_default(),
        };
        Self(format!("{style}{}{style:#}", self.0))
    }

    /// Appends more text.
    pub fn and(mut self, more: impl Into<Text>) -> Self {
        self.0.push_str(&more.into().0);
        self
    }

    /// A bar that is `width` columns long when `share` is 1, in steps of an eighth of a column.
    pub fn bar(share: f64, width: usize) -> Self {
        const PARTS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
        let eighths = (share.clamp(0.0, 1.0) * 8.0 * width as f64).ceil() as usize;
        Self("█".repeat(eighths / 8) + PARTS[eighths % 8]).tone(Tone::Accent)
    }
}

impl<S: AsRef<str>> From<S> for Text {
    fn from(text: S) -> Self {
        Self(escape(text.as_ref()))
    }
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(
            escape("é\x1b[2J\r\n\u{9b}\u{202e}C:\\x"),
            r"é\u{1b}[2J\r\n\u{9b}\u{202e}C:\x"
        );
    }

    #[test]
    fn a_bar_stays_within_its_width() {
        let plain = |share| anstream::adapter::strip_str(&Text::bar(share, 4).0).to_string();
        assert_eq!(plain(0.625), "██▌");
        assert_eq!(plain(f64::INFINITY), "████");
        assert_eq!(plain(f64::NAN), "");
        assert_eq!(plain(-1.0), "");
    }
}
