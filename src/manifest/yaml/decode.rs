//! Turns a file, however an editor saved it, into UTF-8 with plain line ends.

use std::path::Path;
use std::sync::Arc;

use encoding_rs::DecoderResult;

use super::document::SourceFile;
use super::sniff::encoding;
use crate::manifest::diagnostic::Diagnostic;

pub fn decode(path: Arc<Path>, bytes: Vec<u8>) -> Result<SourceFile, Box<Diagnostic>> {
    let mut decoder = encoding(&bytes).new_decoder();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(room.unwrap_or_default());
    let (result, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    drop(bytes);
    let mut file = SourceFile { path, text: tidy(text) };
    if result == DecoderResult::InputEmpty {
        return Ok(file);
    }

    file.text.push(char::REPLACEMENT_CHARACTER);
    let error =
        Diagnostic::error("this is not UTF-8 or UTF-16 text", "save the file with the encoding UTF-8");
    Err(error.at(Arc::new(file).locate_end()).into())
}

/// Makes line ends plain, and drops the BOMs that `cat` leaves in the middle of a file.
fn tidy(mut text: String) -> String {
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    text.shrink_to_fit();
    text
}
