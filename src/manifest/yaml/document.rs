//! Decodes a file and splits it into documents, so that a syntax error in one hides nothing in the others.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use encoding_rs::DecoderResult;
use serde::de::IgnoredAny;

use super::outline::{self, Span};
use super::sniff;
use crate::manifest::compressed::Compressed;
use crate::manifest::diagnostic::{Diagnostic, Excerpt, Location};
use crate::manifest::limits::MAX_MANIFESTS;
use crate::sys::yaml::Mark;

/// How much of a line is shown on each side of a fault; minified JSON is one huge line.
const EXCERPT_CHARS: usize = 100;
/// The parser ends a line at these too, so a comment or a directive with one may hide content.
pub const OTHER_BREAKS: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];

/// What stays of a file for as long as anything points into it.
struct SourceFile {
    path: Arc<Path>,
    bytes: Compressed,
    documents: Box<[Extent]>,
    /// It is made for the file's first diagnostic.
    quoted: OnceLock<Box<QuotedFile>>,
}

struct QuotedFile {
    text: Arc<String>,
    /// For each document, once a diagnostic points into it.
    spans: Box<[OnceLock<Vec<Span>>]>,
}

/// Where a document lies in its file's text. The limit on a file's size keeps the numbers within 32 bits.
struct Extent {
    bytes: Range<u32>,
    line: u32,
    column: u32,
    is_json: bool,
    /// Whether it holds only our manifests, so that its lines may be quoted. It stays false until it `is_judged`.
    is_ours: AtomicBool,
    is_judged: AtomicBool,
}

/// A document with its text at hand.
pub struct Document {
    file: Arc<SourceFile>,
    /// Of the whole file.
    text: Arc<String>,
    number: u32,
}

/// A node of a document, for pointing at later. It doesn't keep the file's text.
#[derive(Clone)]
pub struct Place {
    file: Arc<SourceFile>,
    document: u32,
    node: u32,
}

/// The first `most` documents of a file that hold more than comments.
pub fn documents(path: Arc<Path>, bytes: &Compressed, most: usize) -> Result<Vec<Document>, Box<Diagnostic>> {
    let text = decode(bytes).map_err(|start| not_text(path.clone(), bytes, start))?;
    let pieces = split(&text).flat_map(|range| {
        let json = json_values(&text, range.clone());
        let is_json = json.is_some();
        json.unwrap_or_else(|| vec![range]).into_iter().map(move |range| (range, is_json))
    });
    let mut start = Mark::default();
    let extents = pieces.take(most).map(|(range, is_json)| {
        start = advance(start, &text[start.offset..range.start]);
        Extent::new(start, range.end, is_json)
    });
    let file = SourceFile::new(path, bytes.clone(), extents.collect());
    let text = Arc::new(text);
    let numbers = 0..file.documents.len() as u32;
    Ok(numbers.map(|number| Document { file: file.clone(), text: text.clone(), number }).collect())
}

impl SourceFile {
    fn new(path: Arc<Path>, bytes: Compressed, documents: Box<[Extent]>) -> Arc<Self> {
        Arc::new(Self { path, bytes, documents, quoted: OnceLock::new() })
    }

    fn quoted(&self, text: impl FnOnce() -> Arc<String>) -> &QuotedFile {
        let spans = self.documents.iter().map(|_| OnceLock::new());
        self.quoted.get_or_init(|| QuotedFile { text: text(), spans: spans.collect() }.into())
    }
}

impl Extent {
    fn new(Mark { offset, line, column }: Mark, end: usize, is_json: bool) -> Self {
        let bytes = offset as u32..end as u32;
        Self {
            bytes,
            line: line as u32,
            column: column as u32,
            is_json,
            is_ours: false.into(),
            is_judged: false.into(),
        }
    }
}

impl Document {
    /// The document that runs from `start` to the end of `text`, as if the file had no other.
    fn sole(path: Arc<Path>, bytes: Compressed, text: String, start: Mark) -> Self {
        let file = SourceFile::new(path, bytes, [Extent::new(start, text.len(), false)].into());
        Self { file, text: text.into(), number: 0 }
    }

    /// For values that were never text in a file, such as those of a flag. Their places have only `path`.
    pub fn detached(path: Arc<Path>) -> Self {
        Self::sole(path, Compressed::new(&[]), String::new(), Mark::default())
    }

    pub fn text(&self) -> &str {
        let Range { start, end } = self.extent().bytes;
        &self.text[start as usize..end as usize]
    }

    pub fn place(&self, node: u32) -> Place {
        Place { file: self.file.clone(), document: self.number, node }
    }

    /// For when parsing has shown whether it holds only our manifests. Otherwise that is judged by its words.
    pub fn set_ours(&self, is_ours: bool) {
        self.judge(|| is_ours);
    }

    pub(super) fn is_ours(&self) -> bool {
        self.judge(|| sniff::is_ours(self.text()))
    }

    /// The first verdict stands.
    fn judge(&self, verdict: impl FnOnce() -> bool) -> bool {
        let Extent { is_ours, is_judged, .. } = self.extent();
        if !is_judged.swap(true, Relaxed) {
            is_ours.store(verdict(), Relaxed);
        }
        is_ours.load(Relaxed)
    }

    /// JSON has a parser of its own, because YAML's refuses its surrogate pairs.
    pub(super) fn is_json(&self) -> bool {
        self.extent().is_json
    }

    fn extent(&self) -> &Extent {
        &self.file.documents[self.number as usize]
    }

    pub fn locate_node(&self, node: u32) -> Location {
        let spans = &self.file.quoted(|| self.text.clone()).spans[self.number as usize];
        let spans = spans.get_or_init(|| match self.is_json() {
            // Any other escape of the same length keeps YAML's parser from stopping at a surrogate.
            true => outline::spans(&self.text().replace("\\ud", "\\u0").replace("\\uD", "\\u0")),
            false => outline::spans(self.text()),
        });
        self.locate(spans.get(node as usize).or(spans.last()).copied().unwrap_or_default())
    }

    /// Locates a span that is relative to this document.
    pub(super) fn locate(&self, span: Span) -> Location {
        let Extent { line, column, .. } = *self.extent();
        let excerpt = (!self.text.is_empty()).then(|| Excerpt {
            line: line as usize + span.start.line + 1,
            column: span.start.column + if span.start.line == 0 { column as usize } else { 0 } + 1,
            parts: self.is_ours().then(|| self.quote(span)),
        });
        Location { path: self.file.path.clone(), excerpt }
    }

    /// The span's line, as far as it lies within this document.
    fn quote(&self, span: Span) -> [String; 3] {
        let (before, rest) = self.text().split_at(self.text().floor_char_boundary(span.start.offset));
        let (fault, after) =
            rest.split_at(rest.floor_char_boundary(span.end.saturating_sub(span.start.offset)));
        let line_part =
            |text: &str| text.chars().take_while(|&c| c != '\n').take(EXCERPT_CHARS).collect::<String>();

        let before: Vec<char> = before.chars().rev().take_while(|&c| c != '\n').take(EXCERPT_CHARS).collect();
        let shown = line_part(fault);
        let after = if shown.len() == fault.len() { line_part(after) } else { String::new() };
        [before.into_iter().rev().collect(), shown, after]
    }

    pub fn locate_offset(&self, offset: usize) -> Location {
        let offset = self.text().floor_char_boundary(offset);
        self.locate(Span { start: advance(Mark::default(), &self.text()[..offset]), end: offset })
    }
}

impl Place {
    pub fn locate(&self) -> Location {
        let quoted = self.file.quoted(|| decode(&self.file.bytes).unwrap_or_else(|start| start).into());
        let document = Document { file: self.file.clone(), text: quoted.text.clone(), number: self.document };
        document.locate_node(self.node)
    }
}

/// Turns a file, however an editor saved it, into UTF-8 with plain line ends. The error has the part before the first
/// byte that is no text.
fn decode(bytes: &Compressed) -> Result<String, String> {
    let bytes = bytes.to_vec();
    let mut decoder = sniff::encoding(&bytes).new_decoder();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(room.unwrap_or_default());
    let (result, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    drop(bytes);
    let text = tidy(text);
    if result == DecoderResult::InputEmpty { Ok(text) } else { Err(text) }
}

/// The error for a file that can't be decoded beyond `text`.
fn not_text(path: Arc<Path>, bytes: &Compressed, mut text: String) -> Diagnostic {
    text.push(char::REPLACEMENT_CHARACTER);
    let last = split(&text).last().map_or(0, |range| range.start);
    let start = advance(Mark::default(), &text[..last]);
    let document = Document::sole(path, bytes.clone(), text, start);
    let error =
        Diagnostic::error("this is not UTF-8 or UTF-16 text", "save the file with the encoding UTF-8");
    error.at(document.locate_offset(document.text().len().saturating_sub(1)))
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

fn advance(from: Mark, over: &str) -> Mark {
    let offset = from.offset + over.len();
    match over.rsplit_once('\n') {
        Some((lines, last)) => {
            let line = from.line + 1 + lines.bytes().filter(|&byte| byte == b'\n').count();
            Mark { offset, line, column: last.chars().count() }
        }
        None => Mark { offset, line: from.line, column: from.column + over.chars().count() },
    }
}

/// YAML forbids `---` and `...` at the start of a line inside any scalar, so lines are enough to split by.
fn split(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut lines = text.split_inclusive('\n').peekable();
    let mut offset = 0;
    std::iter::from_fn(move || {
        let mut start = offset;
        let mut has_content = false;
        let mut has_directive = false;
        while let Some(line) = lines.next_if(|line| !has_content || after_marker(line, "---").is_none()) {
            let line_start = offset;
            offset += line.len();
            if let Some(rest) = after_marker(line, "---") {
                start = if std::mem::take(&mut has_directive) { start } else { line_start };
                has_content = !is_blank(rest);
            } else if after_marker(line, "...").is_some_and(is_blank) {
                if has_content {
                    return Some(start..line_start);
                }
                start = offset;
            } else if !has_content && line.starts_with('%') && !line.contains(OTHER_BREAKS) {
                start = if has_directive { start } else { line_start };
                has_directive = true;
            } else {
                has_content = has_content || !is_blank(line);
            }
        }
        has_content.then_some(start..offset)
    })
}

fn after_marker<'a>(line: &'a str, marker: &str) -> Option<&'a str> {
    line.strip_prefix(marker).filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n']))
}

fn is_blank(line: &str) -> bool {
    matches!(line.trim_ascii_start().bytes().next(), None | Some(b'#')) && !line.contains(OTHER_BREAKS)
}

/// The values in a stretch of text, if all of it is JSON: one value, or several in a row as `jq` prints them.
fn json_values(text: &str, range: Range<usize>) -> Option<Vec<Range<usize>>> {
    let json = &text[range.clone()];
    if !json.trim_ascii_start().starts_with(['{', '[']) {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(json).into_iter::<IgnoredAny>();
    let mut values = Vec::new();
    // One past the limit is enough for the caller to refuse the file.
    while values.len() <= MAX_MANIFESTS {
        let start = range.start + stream.byte_offset();
        let Some(value) = stream.next() else { break };
        value.ok()?;
        values.push(start..range.start + stream.byte_offset());
    }
    Some(values)
}
