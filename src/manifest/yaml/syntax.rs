//! Puts the parser's syntax errors into words that name the fix.

use super::document::Document;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::text::Shown;

pub fn explain(document: &Document, error: &serde_yaml::Error) -> Diagnostic {
    let offset = document.text().floor_char_boundary(error.location().map_or(0, |location| location.index()));
    let location = document.locate_offset(offset);
    let above = document.text()[..offset].rsplit('\n').nth(1).unwrap_or_default();
    // The advice may repeat a word of the line, and the parser's message a value.
    let line = location.quote().unwrap_or_default();
    if !document.is_ours() && error.to_string().contains(['"', '`']) {
        return Diagnostic::error("invalid YAML", "if this is no manifest, move the file out of the folder")
            .at(location);
    }
    // The parser's own positions count from the start of the document, not of the file.
    let text = error.to_string();
    let problem =
        text.split(" at line ").next().and_then(|text| text.split(" at position ").next()).unwrap_or(&text);
    if problem.contains("repetition limit") {
        return Diagnostic::error(
            "aliases repeat more than the parser's limit",
            "use fewer aliases of aliases",
        )
        .at(location);
    }
    let context = text.split_once(", while ").and_then(|(_, context)| context.split(" at line ").next());
    let context =
        context.filter(|context| !problem.contains(context)).map(|context| format!(" while {context}"));
    let message = format!("invalid YAML: {}{}", Shown(problem), context.unwrap_or_default());
    Diagnostic::error(message, help(&line, &format!("{above}{line}"), &text)).at(location)
}

/// `around` is the line with the one above it, where the cause often lies.
fn help(line: &str, around: &str, problem: &str) -> String {
    let words = line.split([' ', ',', '{', '}']).filter(|word| !word.contains(['"', '\'']));
    for word in words {
        let bare = word.trim_start_matches('[').trim_end_matches(']');
        if bare == "*" || bare.starts_with("*.") {
            return format!("quote it, as in \"{}\": YAML reads a bare `*` as an alias", Shown(bare));
        }
        if bare.contains("]:") && word.starts_with('[') {
            return format!("quote it, as in \"[{}\": YAML reads a bare `[` as a list", Shown(bare));
        }
        if bare.len() > 1 && bare.starts_with(':') {
            return format!("quote it, as in \"{}\"", Shown(bare));
        }
    }
    let help = if line.starts_with("```") {
        "remove the Markdown fence around the manifests"
    } else if around.contains('\u{a0}') {
        "there is a no-break space on this line or the one above; replace it with a plain space"
    } else if line.contains('\t') {
        "indent with spaces: YAML doesn't allow tabs there"
    } else if problem.contains("unknown anchor") {
        "define the anchor earlier in the same document, or quote it if it is text"
    } else if problem.contains("control characters") {
        "remove the character, and save the file as UTF-8 text"
    } else if problem.contains("quoted scalar") {
        "close the quote that opens on this line or one above; in double quotes a backslash starts an escape"
    } else if problem.contains("flow") {
        "check the commas and the closing `]` or `}` on this line and those above"
    } else if problem.contains("mapping values") {
        "check this line's indentation and the colon on the line above; if a value holds `: `, quote it"
    } else {
        "check the indentation and the colons on this line and the one above"
    };
    help.to_owned()
}
