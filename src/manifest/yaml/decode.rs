//! Turns a file, however an editor saved it, into UTF-8 with plain line ends.

use std::path::Path;
use std::sync::Arc;

use super::SourceFile;
use crate::manifest::diagnostic::Diagnostic;

pub fn decode(path: Arc<Path>, bytes: Vec<u8>) -> Result<SourceFile, Box<Diagnostic>> {
    let decoded = match bytes[..] {
        // Without a BOM, the zero half of a first ASCII character gives the byte order away.
        [0xff, 0xfe, ..] | [1..0x80, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..0x80, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            String::from_utf8_lossy(valid).into_owned()
        }),
    };
    match decoded {
        Ok(text) => Ok(SourceFile { path, text: tidy(text) }),
        Err(readable) => {
            let file = SourceFile { path, text: tidy(readable) + "\u{fffd}" };
            let location = file.locate(file.text.len() - '\u{fffd}'.len_utf8());
            Err(Diagnostic::error(
                "this is not UTF-8 or UTF-16 text",
                "save the file with the encoding UTF-8",
            )
            .at(location)
            .into())
        }
    }
}

/// On an error, gives the text before it.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for c in char::decode_utf16(pairs.iter().copied().map(unit)) {
        match c {
            Ok(c) => text.push(c),
            Err(_) => return Err(text),
        }
    }
    if odd.is_empty() { Ok(text) } else { Err(text) }
}

/// `cat` leaves BOMs in the middle of a file, so all of them go.
fn tidy(mut text: String) -> String {
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    text
}
