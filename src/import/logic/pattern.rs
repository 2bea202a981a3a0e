//! The sources' patterns are PCRE, and search anywhere in a text. snigate's match a whole name.

use std::cell::OnceCell;

use regex_automata::meta;
use regex_automata::util::syntax;
use regex_syntax::ast::{self, AssertionKind, Ast, ClassSet, ClassSetItem, RepetitionKind};
use regex_syntax::hir::{Class, Hir, HirKind, Look};

use crate::model::{Hostname, NamePattern, NameRegex, RegexError};

/// A pattern with more alternatives than this reads better as it is.
const MAX_SHAPES: usize = 32;
const MAX_TEXT: usize = 16 << 10;

/// A fixed text, with or without anything before and after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub is_open_before: bool,
    pub text: String,
    pub is_open_after: bool,
}

impl Shape {
    pub fn new(is_open_before: bool, text: &str, is_open_after: bool) -> Self {
        Self { is_open_before, text: text.to_owned(), is_open_after }
    }

    pub fn is_exact(&self) -> bool {
        !self.is_open_before && !self.is_open_after
    }

    pub fn matches(&self, text: &str) -> bool {
        match (self.is_open_before, self.is_open_after) {
            (false, false) => text == self.text,
            (false, true) => text.starts_with(&self.text),
            (true, false) => text.ends_with(&self.text),
            (true, true) => text.contains(&self.text),
        }
    }

    /// `None` if no name has this shape.
    pub fn to_name(&self) -> Option<NamePattern> {
        let text = self.text.to_ascii_lowercase();
        let host = |text: &str| Hostname::parse(text).ok().filter(|_| !text.ends_with('.'));
        match (self.is_open_before, self.is_open_after) {
            _ if !text.bytes().all(is_in_names) => None,
            (false, false) => host(&text).map(NamePattern::Exact),
            _ if text.is_empty() => Some(NamePattern::Any),
            (true, false) if text.starts_with('.') => host(&text[1..]).map(NamePattern::Below),
            (before, after) => {
                let [before, after] = [before, after].map(|is_open| if is_open { ".*" } else { "" });
                NameRegex::parse(&format!("{before}{}{after}", escape(&text))).ok().map(NamePattern::Regex)
            }
        }
    }

    fn needs_pattern(&self) -> bool {
        !(self.is_exact() || self.text.is_empty() || (self.text.starts_with('.') && !self.is_open_after))
    }
}

pub struct Pattern {
    text: String,
    ignores_case: bool,
    /// The items of the pattern's outermost sequence.
    sequence: Vec<Ast>,
    hir: Hir,
    matcher: OnceCell<Option<meta::Regex>>,
}

impl Pattern {
    /// The error says what snigate's patterns lack.
    pub fn parse(text: &str, ignores_case: bool) -> Result<Self, String> {
        if text.len() > MAX_TEXT {
            return Err("it is longer than the limit of 16 KiB".to_owned());
        }
        let mut parser = ast::parse::ParserBuilder::new().nest_limit(32).build();
        let parsed = parser.parse(text).map_err(|error| error.kind().to_string())?;
        ast::visit(&parsed, SameInPcre)?;
        let mut translator = regex_syntax::hir::translate::TranslatorBuilder::new();
        let hir = translator.unicode(false).utf8(false).build().translate(text, &parsed);
        let hir = hir.map_err(|error| error.kind().to_string())?;
        let sequence = match &parsed {
            Ast::Concat(concat) => concat.asts.clone(),
            other => vec![other.clone()],
        };
        let pattern = Self { text: text.to_owned(), ignores_case, sequence, hir, matcher: OnceCell::new() };
        // Only a count can make a text of this length compile to too much.
        if text.contains('{') && pattern.matcher().is_none() {
            return Err("its counts make it compile to more than the limit of 4 MiB".to_owned());
        }
        Ok(pattern)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn ignores_case(&self) -> bool {
        self.ignores_case || self.text.starts_with("(?i)")
    }

    /// The text of each group, from the whole match on, if it matches.
    pub fn captures(&self, text: &str) -> Option<Vec<String>> {
        let matcher = self.matcher()?;
        let mut captures = matcher.create_captures();
        matcher.captures(text, &mut captures);
        let groups = captures.iter().map(|span| span.and_then(|it| text.get(it.range())).unwrap_or_default());
        captures.is_match().then(|| groups.map(str::to_owned).collect())
    }

    pub fn is_match(&self, text: &str) -> bool {
        // Every key of a list is tried on the empty name, and few need compiling for that.
        self.hir.properties().minimum_len().is_none_or(|least| least <= text.len())
            && self.matcher().is_some_and(|matcher| matcher.is_match(text))
    }

    /// The number of the group that `name` stands for, which is a digit or a group's name.
    pub fn group(&self, name: &str) -> Option<usize> {
        fn find(hir: &Hir, name: &str) -> Option<usize> {
            match hir.kind() {
                HirKind::Capture(group) if group.name.as_deref() == Some(name) => Some(group.index as usize),
                other => other.subs().iter().find_map(|sub| find(sub, name)),
            }
        }
        let count = self.hir.properties().explicit_captures_len();
        name.parse().ok().filter(|number| (1..=count).contains(number)).or_else(|| find(&self.hir, name))
    }

    /// The few fixed texts that it comes to, if it is that simple.
    pub fn shapes(&self) -> Option<Vec<Shape>> {
        let mut shapes = Vec::new();
        for tokens in spell_out(&self.hir)? {
            shapes.extend(Some(shape_of(&tokens)?).filter(|shape| !shapes.contains(shape)));
        }
        Some(shapes)
    }

    /// The text of each way through it, without anchors and `.*`, and with a dot for any character. `None` if there are many.
    pub fn spellings(&self) -> Option<Vec<String>> {
        let letter = |token: &Token| match token {
            Token::Byte(byte) => Some(char::from(*byte)),
            Token::AnyByte => Some('.'),
            _ => None,
        };
        Some(spell_out(&self.hir)?.iter().map(|way| way.iter().filter_map(letter).collect()).collect())
    }

    /// The names that it matches: as names and wildcards, if those can say it.
    pub fn to_names(&self) -> Result<Vec<NamePattern>, String> {
        if self.sequence.iter().any(is_optional_port_or_path) {
            let rest = self.sequence.iter().filter(|item| !is_optional_port_or_path(item));
            return Self::parse(&String::from_iter(rest.map(|it| self.source_of(it))), self.ignores_case)?
                .to_names();
        }
        match self.shapes() {
            Some(shapes) if shapes.len() == 1 || !shapes.iter().any(Shape::needs_pattern) => {
                Ok(shapes.iter().filter_map(Shape::to_name).collect())
            }
            _ => Ok(self.to_name_regex()?.map(NamePattern::Regex).into_iter().collect()),
        }
    }

    /// It has the same groups. `None` if it matches no name.
    pub fn to_name_regex(&self) -> Result<Option<NameRegex>, String> {
        let is_anchor =
            |item: Option<&Ast>, kind| matches!(item, Some(Ast::Assertion(it)) if it.kind == kind);
        let flags = usize::from(self.text.starts_with("(?i)"));
        let has_start = is_anchor(self.sequence.get(flags), AssertionKind::StartLine);
        let has_end = is_anchor(self.sequence.last(), AssertionKind::EndLine);
        let inner = &self.text[4 * flags + usize::from(has_start)..self.text.len() - usize::from(has_end)];
        let is_choice = matches!(self.sequence[..], [Ast::Alternation(_)]);
        let has_groups = self.hir.properties().explicit_captures_len() > 0;
        let is_open_at = |end: Option<&Ast>| end.is_some_and(|item| self.source_of(item) == ".*");
        // A search finds the leftmost match, which decides what the groups take.
        let before = match has_start || is_open_at(self.sequence.get(flags)) {
            true => "",
            false if has_groups => ".*?",
            false => ".*",
        };
        let after = if has_end || is_open_at(self.sequence.last()) { "" } else { ".*" };
        let grouped = format!("{before}(?:{inner}){after}");
        let plain = if is_choice { grouped.clone() } else { format!("{before}{inner}{after}") };
        // snigate takes `a-*.b` for a mistaken glob, but the source's author has had it as a pattern.
        match NameRegex::parse(&plain).or_else(|_| NameRegex::parse(&grouped)) {
            Ok(regex) => Ok(Some(regex)),
            Err(RegexError::MatchesNothing) => Ok(None),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Cuts it at each of these characters that it must match. Each piece is anchored where it was cut.
    pub fn split(&self, separators: &[char]) -> Option<(Vec<char>, Vec<Self>)> {
        let mut found = Vec::new();
        let mut pieces = vec![String::new()];
        for item in &self.sequence {
            match item {
                Ast::Literal(literal) if separators.contains(&literal.c) => {
                    found.push(literal.c);
                    pieces.last_mut()?.push('$');
                    pieces.push("^".to_owned());
                }
                other => pieces.last_mut()?.push_str(self.source_of(other)),
            }
        }
        let pieces: Result<_, _> = pieces.iter().map(|it| Self::parse(it, self.ignores_case())).collect();
        Some((found, pieces.ok()?))
    }

    fn source_of(&self, item: &Ast) -> &str {
        &self.text[item.span().start.offset..item.span().end.offset]
    }

    fn matcher(&self) -> Option<&meta::Regex> {
        let syntax = syntax::Config::new().unicode(false).utf8(false).case_insensitive(self.ignores_case);
        let config = meta::Config::new().utf8_empty(false).hybrid(false).nfa_size_limit(Some(4 << 20));
        let build = || meta::Builder::new().syntax(syntax).configure(config).build(&self.text).ok();
        self.matcher.get_or_init(build).as_ref()
    }
}

/// One pattern for the names that begin as `start` demands and end as `end` does, if both demand no more.
pub fn join(start: &NamePattern, end: &NamePattern) -> Option<NamePattern> {
    let unescaped = |text: &str| Some(text.replace(r"\.", ".")).filter(|plain| escape(plain) == text);
    let fixed = |text: &str| unescaped(text).filter(|plain| plain.bytes().all(is_in_names));
    let NamePattern::Regex(start) = start else { return None };
    let start = fixed(start.as_str().strip_suffix(".*")?)?;
    let end = match end {
        NamePattern::Below(parent) => format!(".{parent}"),
        NamePattern::Regex(regex) => fixed(regex.as_str().strip_prefix(".*")?)?,
        _ => return None,
    };
    // The two may overlap, as `api.` and `.example.com` do in `api.example.com`.
    let overlaps = (1..=start.len().min(end.len())).filter(|length| start.ends_with(&end[..*length]));
    let short = overlaps.map(|length| escape(&format!("{start}{}", &end[length..])));
    let all: Vec<_> = short.chain([format!("{}.*{}", escape(&start), escape(&end))]).collect();
    NameRegex::parse(&all.join("|")).ok().map(NamePattern::Regex)
}

/// As in `(:[0-9]+)?`. A hello's name has neither, and snigate reads a Host without its port.
fn is_optional_port_or_path(item: &Ast) -> bool {
    let Ast::Repetition(optional) = item else { return false };
    let (RepetitionKind::ZeroOrOne, Ast::Group(group)) = (&optional.op.kind, &*optional.ast) else {
        return false;
    };
    let first = if let Ast::Concat(concat) = &*group.ast { concat.asts.first() } else { Some(&*group.ast) };
    matches!(first, Some(Ast::Literal(literal)) if [':', '/'].contains(&literal.c))
}

fn is_in_names(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

fn escape(name: &str) -> String {
    name.replace('.', r"\.")
}

/// Refuses the syntax that both engines take, but read differently.
struct SameInPcre;

impl ast::Visitor for SameInPcre {
    type Output = ();
    type Err = String;

    fn finish(self) -> Result<(), String> {
        Ok(())
    }

    fn visit_pre(&mut self, item: &Ast) -> Result<(), String> {
        use AssertionKind::{EndLine, EndText, NotWordBoundary, StartLine, StartText, WordBoundary};
        const SPACED: &str = "the flag `x` is not supported";
        let is_spaced = |flags: &ast::Flags| flags.flag_state(ast::Flag::IgnoreWhitespace).is_some();
        match item {
            Ast::Repetition(outer) if matches!(*outer.ast, Ast::Repetition(_)) => {
                Err("possessive repetitions are not supported".to_owned())
            }
            Ast::Assertion(it)
                if !matches!(
                    it.kind,
                    StartLine | EndLine | StartText | EndText | WordBoundary | NotWordBoundary
                ) =>
            {
                Err(r"`\<` and `\>` mean something else here".to_owned())
            }
            Ast::Flags(it) if is_spaced(&it.flags) => Err(SPACED.to_owned()),
            Ast::Group(it) if it.flags().is_some_and(is_spaced) => Err(SPACED.to_owned()),
            Ast::ClassBracketed(class) if matches!(class.kind, ClassSet::BinaryOp(_)) => {
                Err("`--`, `&&` and `~~` in a class mean something else here".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), String> {
        match item {
            ClassSetItem::Bracketed(_) => Err("a `[` in a class needs a backslash here".to_owned()),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Token {
    Start,
    End,
    /// `\b` and its like.
    Boundary,
    Byte(u8),
    /// `.`
    AnyByte,
    /// `.*`
    Anything,
    /// `.+`
    Something,
}

/// Each way through a pattern. `None` if there are many.
fn spell_out(hir: &Hir) -> Option<Vec<Vec<Token>>> {
    let ways = match hir.kind() {
        HirKind::Empty => vec![Vec::new()],
        HirKind::Literal(literal) => vec![literal.0.iter().copied().map(Token::Byte).collect()],
        HirKind::Look(Look::Start) => vec![vec![Token::Start]],
        HirKind::Look(Look::End) => vec![vec![Token::End]],
        HirKind::Look(_) => vec![vec![Token::Boundary]],
        HirKind::Class(class) if takes_any(class) => vec![vec![Token::AnyByte]],
        HirKind::Class(class) => {
            let mut bytes: Vec<_> = bytes_of(class)?.iter().map(u8::to_ascii_lowercase).collect();
            bytes.sort_unstable();
            bytes.dedup();
            (bytes.len() <= 4).then(|| bytes.into_iter().map(|byte| vec![Token::Byte(byte)]).collect())?
        }
        HirKind::Capture(group) => spell_out(&group.sub)?,
        HirKind::Repetition(repeated) => match (repeated.min, repeated.max, repeated.sub.kind()) {
            (0, Some(1), _) => [vec![Vec::new()], spell_out(&repeated.sub)?].concat(),
            (0, None, HirKind::Class(class)) if takes_any(class) => vec![vec![Token::Anything]],
            (1, None, HirKind::Class(class)) if takes_any(class) => vec![vec![Token::Something]],
            _ => return None,
        },
        HirKind::Alternation(choices) => choices.iter().map(spell_out).collect::<Option<Vec<_>>>()?.concat(),
        HirKind::Concat(items) => items.iter().try_fold(vec![Vec::new()], |ways, item| {
            let ends = spell_out(item)?;
            let longer = ways.iter().flat_map(|way| ends.iter().map(move |end| [&way[..], end].concat()));
            (ways.len() * ends.len() <= MAX_SHAPES).then(|| longer.collect())
        })?,
    };
    (ways.len() <= MAX_SHAPES).then_some(ways)
}

fn takes_any(class: &Class) -> bool {
    bytes_of(class).is_some_and(|bytes| (b'!'..=b'~').all(|byte| bytes.contains(&byte)))
}

fn bytes_of(class: &Class) -> Option<Vec<u8>> {
    let class = match class {
        Class::Bytes(class) => class.clone(),
        Class::Unicode(class) => class.to_byte_class()?,
    };
    Some(class.iter().flat_map(|range| range.start()..=range.end()).collect())
}

fn shape_of(tokens: &[Token]) -> Option<Shape> {
    let is_byte = |token: &Token| matches!(token, Token::Byte(_));
    let Some(first) = tokens.iter().position(is_byte) else {
        let inner = tokens.strip_prefix(&[Token::Start]).unwrap_or(tokens);
        let inner = inner.strip_suffix(&[Token::End]).unwrap_or(inner);
        let is_open = tokens != [Token::Start, Token::End];
        return matches!(inner, [] | [Token::Anything | Token::Something])
            .then(|| Shape::new(is_open, "", is_open));
    };
    let last = tokens.iter().rposition(is_byte)?;
    let bytes =
        tokens[first..=last].iter().map(|it| if let Token::Byte(byte) = it { Some(*byte) } else { None });
    let text = String::from_utf8(bytes.collect::<Option<_>>()?).ok()?;
    // No name begins or ends with a dot, so beside one `.+` says no more than `.*`.
    let is_open = |side: Vec<Token>, anchor, has_dot| match side[..] {
        [only] if only == anchor => Some(false),
        [] | [Token::Anything] => Some(true),
        [outer, Token::Anything] if outer == anchor => Some(true),
        [Token::Something] if has_dot => Some(true),
        [outer, Token::Something] if outer == anchor && has_dot => Some(true),
        _ => None,
    };
    let before = is_open(tokens[..first].to_vec(), Token::Start, text.starts_with('.'))?;
    let after = is_open(tokens[last + 1..].iter().rev().copied().collect(), Token::End, text.ends_with('.'))?;
    Some(Shape::new(before, &text, after))
}
