//! The file that holds one saved prefix. `docs/formats.md` gives the layout.
//!
//! It is a header and a run of segments, each with what the state has gained since the one before.
//! A segment's length is written last, so one that a killed writer left unfinished is passed over.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Take, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::prefix::{Prefix, Reuse, Tags};
use crate::{Engine, Sequence};

const MAGIC: &[u8; 8] = b"COLIPRFX";
const VERSION: u32 = 2;
const REUSE_CODES: [Reuse; 3] = [Reuse::Cut, Reuse::Whole, Reuse::Interim];
/// No model's context comes near this, so a longer list is damage and is not read into memory.
const MAX_LIST: u32 = 1 << 24;
/// The size of a checksum, and of a segment's length.
const WORD_BYTES: u64 = 8;
const BUFFER_BYTES: usize = 1 << 18;

/// Why a file cannot be used. Only damage is a reason to delete it.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("a newer release wrote it, in format version {0}")]
    Newer(u32),
    #[error("it cannot be read: {0}")]
    Unreadable(io::Error),
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
            _ => Self::Unreadable(error),
        }
    }
}

fn damaged(cause: impl ToString) -> Unusable {
    Unusable::Damaged(cause.to_string())
}

/// What a file's finished segments say that they hold.
pub struct Header {
    pub prefix: Prefix,
    /// Where the last of them ends.
    end: u64,
}

/// Hashes a file's header, and then what is read or written through it.
struct Checksummed<T> {
    inner: T,
    hash: Xxh3,
}

impl<T> Checksummed<T> {
    fn new(tags: &Tags, inner: T) -> Self {
        let mut hash = Xxh3::new();
        hash.update(&header_bytes(tags));
        Self { inner, hash }
    }
}

impl<R: Read> Read for Checksummed<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(bytes)?;
        self.hash.update(&bytes[..count]);
        Ok(count)
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

fn header_bytes(tags: &Tags) -> Vec<u8> {
    let labels = [tags.salt, tags.conversation].map(u128::to_le_bytes);
    [&MAGIC[..], &VERSION.to_le_bytes(), labels.as_flattened()].concat()
}

/// An upper bound of what a file that holds `saved` tokens grows by to hold a state.
pub fn size(prefix: &Prefix, sequence: &Sequence, saved: usize) -> u64 {
    // The segment and the state each list the tokens, and the state has a length for each layer.
    const HEADERS: usize = 4096;
    let lists = 4 * (2 * (prefix.tokens.len() - saved) + prefix.tags.boundaries.len());
    sequence.bytes_since(saved) + (lists + HEADERS) as u64
}

pub fn write(mut file: &File, prefix: &Prefix, sequence: &Sequence) -> io::Result<()> {
    file.write_all(&header_bytes(&prefix.tags))?;
    write_segment(file, prefix, sequence, 0)
}

/// Adds to a file that holds the first `saved` tokens of `prefix`. Returns false if the file is not
/// that, or if another process is adding to it.
pub fn append(path: &Path, prefix: &Prefix, sequence: &Sequence, saved: usize) -> io::Result<bool> {
    let Ok(mut file) = File::options().read(true).write(true).open(path) else { return Ok(false) };
    let header = file.try_lock().ok().and_then(|()| walk(&file, usize::MAX, |_, _| Ok(())).ok());
    let Some(Header { end, .. }) = header.filter(|found| {
        header_bytes(&found.prefix.tags) == header_bytes(&prefix.tags)
            && found.prefix.tokens == prefix.tokens[..saved]
    }) else {
        return Ok(false);
    };
    file.set_len(end)?;
    file.seek(SeekFrom::Start(end))?;
    // What a full disk cut short is of no use, and takes the last of its room.
    write_segment(&file, prefix, sequence, saved).inspect_err(|_| _ = file.set_len(end))?;
    Ok(true)
}

fn write_segment(
    mut file: &File,
    Prefix { tokens, tags, reuse }: &Prefix,
    sequence: &Sequence,
    saved: usize,
) -> io::Result<()> {
    let code = REUSE_CODES.iter().take_while(|&known| known != reuse).count() as u32;
    let boundaries: Vec<_> = tags.boundaries.iter().map(|&len| len as u32).collect();
    let start = file.stream_position()?;
    file.write_all(&0_u64.to_le_bytes())?;
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, Checksummed::new(tags, file));
    out.write_all(&code.to_le_bytes())?;
    write_list(&mut out, &tokens[saved..])?;
    write_list(&mut out, &boundaries)?;
    sequence.write_since(saved, &mut out)?;
    out.flush()?;
    file.write_all(&out.get_ref().hash.digest().to_le_bytes())?;
    let length = file.stream_position()? - start - WORD_BYTES;
    coli_host::write_all_at(file, &length.to_le_bytes(), start)
}

/// What a file says that it holds. No checksum is looked at.
pub fn describe(path: &Path) -> Result<Header, Unusable> {
    walk(&File::open(path)?, usize::MAX, |_, _| Ok(()))
}

/// Reads segments until the state has `tokens` tokens or more, or there are no others.
pub fn read(path: &Path, tokens: usize, engine: &Engine) -> Result<Sequence, Unusable> {
    let mut state = engine.new_sequence();
    walk(&File::open(path)?, tokens, |segment, prefix| {
        state = std::mem::replace(&mut state, engine.new_sequence())
            .read_more(engine.context(), segment)
            .map_err(|error| error.downcast::<io::Error>().map_or_else(damaged, Unusable::from))?;
        let sum = segment.hash.digest();
        if sum != u64::from_le_bytes(read_array(segment)?) || segment.inner.limit() > 0 {
            return Err(damaged("its checksum is wrong"));
        }
        if state.tokens() != prefix.tokens {
            return Err(damaged("its state is of other tokens than its header names"));
        }
        Ok(())
    })?;
    Ok(state)
}

type Segment<'a, 'f> = Checksummed<Take<&'a mut BufReader<&'f File>>>;

/// Goes through the finished segments until they hold `tokens` tokens. `visit` is given each at the
/// start of its state, and the prefix that ends with it.
fn walk(
    file: &File,
    tokens: usize,
    mut visit: impl FnMut(&mut Segment, &Prefix) -> Result<(), Unusable>,
) -> Result<Header, Unusable> {
    let (size, mut input) = (file.metadata()?.len(), BufReader::new(file));
    let (magic, version) = (read_array(&mut input)?, read_u32(&mut input)?);
    if magic != *MAGIC || version < VERSION {
        return Err(damaged("it does not start as a saved prefix of these numerics does"));
    }
    if version > VERSION {
        return Err(Unusable::Newer(version));
    }
    let mut prefix = Prefix { tokens: Vec::new(), tags: Tags::default(), reuse: Reuse::Whole };
    prefix.tags.salt = u128::from_le_bytes(read_array(&mut input)?);
    prefix.tags.conversation = u128::from_le_bytes(read_array(&mut input)?);
    let mut end = input.stream_position()?;
    while prefix.tokens.len() < tokens && end + WORD_BYTES <= size {
        input.seek(SeekFrom::Start(end))?;
        let (start, length) = (end + WORD_BYTES, u64::from_le_bytes(read_array(&mut input)?));
        if !(1..=size - start).contains(&length) {
            break;
        }
        let segment = &mut Checksummed::new(&prefix.tags, (&mut input).take(length));
        let reuse = REUSE_CODES.get(read_u32(segment)? as usize).copied();
        prefix.reuse = reuse.ok_or_else(|| damaged("its kind is unknown"))?;
        prefix.tokens.extend(read_list(segment)?);
        prefix.tags.boundaries = read_list(segment)?.into_iter().map(|len| len as usize).collect();
        visit(segment, &prefix)?;
        end = start + length;
    }
    if prefix.tokens.is_empty() {
        return Err(damaged("it is cut short"));
    }
    Ok(Header { prefix, end })
}

fn write_list(out: &mut impl Write, list: &[u32]) -> io::Result<()> {
    [list.len() as u32].iter().chain(list).try_for_each(|word| out.write_all(&word.to_le_bytes()))
}

fn read_list(input: &mut impl Read) -> Result<Vec<u32>, Unusable> {
    match read_u32(input)? {
        count @ ..=MAX_LIST => Ok((0..count).map(|_| read_u32(input)).collect::<Result<_, _>>()?),
        count => Err(damaged(format!("it lists {count} tokens"))),
    }
}

fn read_u32(input: &mut impl Read) -> io::Result<u32> {
    read_array(input).map(u32::from_le_bytes)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
