//! libyaml's events, for the positions and aliases that serde_yaml keeps to itself.
//!
//! This is the very parser under serde_yaml, so the two never disagree about a document.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub offset: usize,
    /// From 0, as is `column`.
    pub line: usize,
    pub column: usize,
}

pub enum EventKind {
    Scalar,
    Alias,
    Open {
        is_list: bool,
    },
    Close,
    /// The start or end of the stream or a document.
    Frame,
}

pub struct Event {
    pub kind: EventKind,
    /// The anchor that a node defines, or that an alias names.
    pub anchor: Option<Vec<u8>>,
    pub start: Mark,
    pub end: usize,
}

/// Ends at the end of the text or at its first syntax error.
pub struct Events<'a> {
    /// From `Box::into_raw`: the parser points into itself, so it must not move.
    parser: *mut unsafe_libyaml::yaml_parser_t,
    text: PhantomData<&'a str>,
}

impl<'a> Events<'a> {
    pub fn new(text: &'a str) -> Self {
        let parser = Box::into_raw(Box::<unsafe_libyaml::yaml_parser_t>::new_uninit()).cast();
        // SAFETY: `parser` is a live allocation that the first call fills in whole (it aborts
        // rather than fail), and the lifetime keeps `text` alive for as long as the parser.
        unsafe {
            let _ = unsafe_libyaml::yaml_parser_initialize(parser);
            unsafe_libyaml::yaml_parser_set_encoding(parser, unsafe_libyaml::YAML_UTF8_ENCODING);
            unsafe_libyaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        }
        Self { parser, text: PhantomData }
    }
}

impl Iterator for Events<'_> {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let mut slot = MaybeUninit::<unsafe_libyaml::yaml_event_t>::uninit();
        // SAFETY: the parser is initialised. A successful parse fills the event in, its type says
        // which member of the union is live, and an anchor is null or a C string that lives until
        // the event is deleted, which is after it is copied.
        unsafe {
            if unsafe_libyaml::yaml_parser_parse(self.parser, slot.as_mut_ptr()).fail {
                return None;
            }
            let raw = slot.assume_init_mut();
            let (kind, anchor) = match raw.type_ {
                unsafe_libyaml::YAML_NO_EVENT => return None,
                unsafe_libyaml::YAML_SCALAR_EVENT => (EventKind::Scalar, raw.data.scalar.anchor),
                unsafe_libyaml::YAML_ALIAS_EVENT => (EventKind::Alias, raw.data.alias.anchor),
                unsafe_libyaml::YAML_SEQUENCE_START_EVENT => {
                    (EventKind::Open { is_list: true }, raw.data.sequence_start.anchor)
                }
                unsafe_libyaml::YAML_MAPPING_START_EVENT => {
                    (EventKind::Open { is_list: false }, raw.data.mapping_start.anchor)
                }
                unsafe_libyaml::YAML_SEQUENCE_END_EVENT | unsafe_libyaml::YAML_MAPPING_END_EVENT => {
                    (EventKind::Close, std::ptr::null_mut())
                }
                _ => (EventKind::Frame, std::ptr::null_mut()),
            };
            let event = Event {
                kind,
                anchor: (!anchor.is_null()).then(|| CStr::from_ptr(anchor.cast()).to_bytes().to_vec()),
                start: Mark {
                    offset: raw.start_mark.index as usize,
                    line: raw.start_mark.line as usize,
                    column: raw.start_mark.column as usize,
                },
                end: raw.end_mark.index as usize,
            };
            unsafe_libyaml::yaml_event_delete(raw);
            Some(event)
        }
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        // SAFETY: the parser is initialised, came from `Box::into_raw`, and is not used again.
        unsafe {
            unsafe_libyaml::yaml_parser_delete(self.parser);
            drop(Box::from_raw(self.parser));
        }
    }
}
