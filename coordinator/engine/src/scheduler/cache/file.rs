//! The file that holds one saved prefix. `docs/formats.md` gives the layout.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::prefix::{Prefix, Reuse, Tags};
use crate::{Engine, Sequence};

const MAGIC: &[u8; 8] = b"COLIPRFX";
const VERSION: u32 = 2;
const REUSE_CODES: [Reuse; 3] = [Reuse::Cut, Reuse::Whole, Reuse::Interim];
/// No model's context comes near this, so a longer list is damage and is not read into memory.
const MAX_LIST: u32 = 1 << 24;
const CHECKSUM_BYTES: u64 = 8;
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

pub struct Header {
    /// Version 1 has no tags.
    pub version: u32,
    pub prefix: Prefix,
}

/// Hashes what is written through it.
struct Checksummed<W> {
    inner: W,
    hash: Xxh3,
}

impl<W: Write> Checksummed<W> {
    fn buffered(inner: W) -> BufWriter<Self> {
        BufWriter::with_capacity(BUFFER_BYTES, Self { inner, hash: Xxh3::new() })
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

/// An upper bound of the size of a state's file.
pub fn size(prefix: &Prefix, sequence: &Sequence) -> u64 {
    // The header and the state each list the tokens, and the state has a length for each layer.
    const HEADERS: usize = 4096;
    let lists = 4 * (2 * prefix.tokens.len() + prefix.tags.boundaries.len());
    sequence.bytes() + (lists + HEADERS) as u64
}

pub fn write(mut file: &File, prefix: &Prefix, sequence: &Sequence) -> io::Result<()> {
    let Prefix { tokens, tags, reuse } = prefix;
    let code = REUSE_CODES.iter().take_while(|&known| known != reuse).count() as u32;
    let boundaries: Vec<_> = tags.boundaries.iter().map(|&len| len as u32).collect();
    let mut out = Checksummed::buffered(file);
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    out.write_all(&code.to_le_bytes())?;
    write_list(&mut out, tokens)?;
    out.write_all(&tags.salt.to_le_bytes())?;
    out.write_all(&tags.conversation.to_le_bytes())?;
    write_list(&mut out, &boundaries)?;
    sequence.write_to(&mut out)?;
    out.flush()?;
    file.write_all(&out.get_ref().hash.digest().to_le_bytes())
}

/// What a file says that it holds. The checksum is not looked at.
pub fn describe(path: &Path) -> Result<Header, Unusable> {
    read_header(&mut BufReader::new(File::open(path)?))
}

pub fn read(path: &Path, engine: &Engine) -> Result<Sequence, Unusable> {
    let mut file = File::open(path)?;
    let body = file.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
    // The version comes first, because a newer one may have another kind of checksum.
    let header = read_header(&mut BufReader::new(&file))?;
    file.rewind()?;
    let mut sum = Checksummed::buffered(io::sink());
    io::copy(&mut (&file).take(body), &mut sum)?;
    sum.flush()?;
    if sum.get_ref().hash.digest() != u64::from_le_bytes(read_array(&mut file)?) {
        return Err(damaged("its checksum is wrong"));
    }

    file.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, file.take(body));
    read_header(&mut input)?;
    let sequence = engine
        .read_sequence(&mut input)
        .map_err(|error| error.downcast::<io::Error>().map_or_else(damaged, Unusable::from))?;
    if sequence.tokens() != header.prefix.tokens {
        return Err(damaged("its state is of other tokens than its header names"));
    }
    Ok(sequence)
}

fn read_header(input: &mut impl Read) -> Result<Header, Unusable> {
    let (magic, version) = (read_array(input)?, read_u32(input)?);
    if magic != *MAGIC || version == 0 {
        return Err(damaged("it does not start as a saved prefix does"));
    }
    if version > VERSION {
        return Err(Unusable::Newer(version));
    }
    let reuse = REUSE_CODES.get(read_u32(input)? as usize).copied();
    let reuse = reuse.ok_or_else(|| damaged("its kind is unknown"))?;
    let tokens = read_list(input)?;
    let mut tags = Tags::default();
    if version > 1 {
        tags.salt = u128::from_le_bytes(read_array(input)?);
        tags.conversation = u128::from_le_bytes(read_array(input)?);
        tags.boundaries = read_list(input)?.into_iter().map(|len| len as usize).collect();
    }
    Ok(Header { version, prefix: Prefix { tokens, tags, reuse } })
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
