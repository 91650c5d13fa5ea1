//! The tokens to score, from a file of any size. They wait in a temporary file, so that a fault in
//! the input shows before hours are spent on it, and a pipe can be read too.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use coli_image::Image;
use coli_text::TextModel;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use tempfile::SpooledTempFile;

use super::encoder::PieceEncoder;

/// A smaller input needs no temporary file.
pub(crate) const IN_MEMORY_BYTES: usize = 1 << 20;
pub(crate) const SPOOL_FAILED: &str = "cannot use a temporary file; free some space or set TMPDIR";
/// So many of a text's tokens are read at once. The rest wait until the context is known.
const FIRST_TOKENS: usize = 1 << 16;
const READ_BYTES: u64 = 1 << 16;

/// Opens a text file as UTF-8, without its byte order mark. UTF-16 that has one is converted.
pub(crate) fn open_text(path: &Path) -> Result<BufReader<Box<dyn Read>>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    Ok(BufReader::new(Box::new(text)))
}

pub struct Tokens {
    spool: BufWriter<SpooledTempFile>,
    count: usize,
    largest: u32,
    unread: Option<TextFile>,
    pub(super) images: Vec<Image>,
}

impl Tokens {
    fn new(unread: Option<TextFile>) -> Self {
        let spool = BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES));
        Self { spool, count: 0, largest: 0, unread, images: Vec::new() }
    }

    /// Reads a JSON list of ids.
    pub fn from_json(path: &Path) -> Result<Self> {
        let mut tokens = Self::new(None);
        let mut json = serde_json::Deserializer::from_reader(open_text(path)?);
        json.deserialize_seq(&mut tokens).and_then(|()| json.end()).with_context(|| {
            format!("cannot read {} as a JSON list of token ids, like [5, 9, 2]", path.display())
        })?;
        Ok(tokens)
    }

    /// Starts tokenising a text. [`Self::read_past`] takes that further.
    pub fn from_text(path: &Path, model: TextModel) -> Result<Self> {
        let (reader, encoder) = (open_text(path)?, PieceEncoder::new(&model)?);
        let file = TextFile { path: path.to_owned(), reader, pending: Vec::new(), encoder, model };
        let mut tokens = Self::new(Some(file));
        tokens.read_past(FIRST_TOKENS)?;
        Ok(tokens)
    }

    /// Adds the images that the placeholders among the tokens stand for, one each.
    pub fn with_images(self, images: Vec<Image>) -> Self {
        Self { images, ..self }
    }

    /// How many tokens have been read.
    pub fn count(&self) -> usize {
        self.count
    }

    pub(super) fn largest(&self) -> u32 {
        self.largest
    }

    /// Reads until there are more than `limit` tokens, and says whether the input ended.
    pub fn read_past(&mut self, limit: usize) -> Result<bool> {
        while let Some(mut file) = self.unread.take_if(|_| self.count <= limit) {
            let more = file.read();
            let more = more.with_context(|| format!("cannot read {}", file.path.display()))?;
            let ended = more.is_none();
            let tokens = more.map_or_else(|| file.encoder.finish(&file.model), Ok)?;
            tokens.into_iter().try_for_each(|token| self.push(token)).context(SPOOL_FAILED)?;
            self.unread = (!ended).then_some(file);
        }
        Ok(self.unread.is_none())
    }

    fn push(&mut self, token: u32) -> io::Result<()> {
        self.count += 1;
        self.largest = self.largest.max(token);
        self.spool.write_all(&token.to_ne_bytes())
    }

    /// The tokens that have been read, `length` at a time.
    pub(super) fn windows(
        mut self,
        length: usize,
    ) -> Result<impl Iterator<Item = Result<Vec<u32>>>> {
        self.spool.rewind().context(SPOOL_FAILED)?;
        Ok((0..self.count).step_by(length).map(move |start| {
            let mut window = vec![0; length.min(self.count - start)];
            let bytes = bytemuck::cast_slice_mut(&mut window);
            self.spool.get_mut().read_exact(bytes).context(SPOOL_FAILED)?;
            Ok(window)
        }))
    }
}

impl<'de> Visitor<'de> for &mut Tokens {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(token) = list.next_element()? {
            self.push(token).map_err(|error| Error::custom(format!("{SPOOL_FAILED}: {error}")))?;
        }
        Ok(())
    }
}

struct TextFile {
    path: PathBuf,
    reader: BufReader<Box<dyn Read>>,
    /// The start of a character, or of a CRLF, whose end is in the next read.
    pending: Vec<u8>,
    encoder: PieceEncoder,
    model: TextModel,
}

impl TextFile {
    /// The tokens that one more read settles, or `None` once all of the text has been encoded.
    fn read(&mut self) -> Result<Option<Vec<u32>>> {
        const NOT_UTF8: &str = "it is not UTF-8 text; save it as UTF-8";
        let ended = self.reader.by_ref().take(READ_BYTES).read_to_end(&mut self.pending)? == 0;
        if self.pending.is_empty() {
            return Ok(None);
        }
        let whole = match str::from_utf8(&self.pending) {
            Ok(text) => text,
            Err(error) if !ended && error.error_len().is_none() => {
                str::from_utf8(&self.pending[..error.valid_up_to()])?
            }
            Err(_) => return Err(anyhow!(NOT_UTF8)),
        };
        // UTF-16 without a byte order mark is valid UTF-8, with a zero beside each letter.
        ensure!(whole.matches('\0').count() <= 1 + whole.len() / 4, NOT_UTF8);
        let text = whole.strip_suffix('\r').filter(|_| !ended).unwrap_or(whole);
        let tokens =
            self.encoder.push(&self.model, &text.replace("\r\n", "\n").replace('\r', "\n"))?;
        self.pending.drain(..text.len());
        Ok(Some(tokens))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_reads_alike_however_it_was_saved() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny-chat");
        let model = || TextModel::open(&folder).unwrap();
        // With CRLF a line has 5 bytes, so reads end inside both the letter and the line's end.
        let text = "aé\n".repeat(70_000);
        let windows = text.replace('\n', "\r\n");
        let utf16 = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
        let expected = model().encode(&text).unwrap();
        for bytes in [windows.into_bytes(), text.replace('\n', "\r").into_bytes(), utf16.collect()]
        {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let mut tokens = Tokens::from_text(file.path(), model()).unwrap();
            assert!(!tokens.read_past(100).unwrap() && tokens.read_past(usize::MAX).unwrap());
            let read: Vec<_> = tokens.windows(999).unwrap().flat_map(Result::unwrap).collect();
            assert!(read == expected);
        }
    }
}
