//! The file that holds one saved prefix. `docs/api.md` gives the layout.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use super::index::Reuse;
use crate::{Engine, Sequence};

const MAGIC: &[u8; 8] = b"COLIPRFX";
const VERSION: u32 = 1;
const REUSE_CODES: [Reuse; 3] = [Reuse::Cut, Reuse::Whole, Reuse::Interim];
const CHECKSUM_BYTES: u64 = 8;
const BUFFER_BYTES: usize = 1 << 18;

/// Hashes what is written through it.
struct Summed<W> {
    inner: W,
    hash: Xxh3,
}

impl<W: Write> Summed<W> {
    fn buffered(inner: W) -> BufWriter<Self> {
        BufWriter::with_capacity(BUFFER_BYTES, Self { inner, hash: Xxh3::new() })
    }
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub fn write(mut file: &File, sequence: &Sequence, reuse: Reuse) -> Result<()> {
    let mut out = Summed::buffered(file);
    let code = REUSE_CODES.iter().take_while(|&&known| known != reuse).count();
    let tokens = sequence.tokens();
    out.write_all(MAGIC)?;
    for word in [VERSION, code as u32, tokens.len() as u32].iter().chain(tokens) {
        out.write_all(&word.to_le_bytes())?;
    }
    sequence.write_to(&mut out)?;
    out.flush()?;
    Ok(file.write_all(&out.get_ref().hash.digest().to_le_bytes())?)
}

/// What a file holds, from its first bytes.
pub fn read_header(input: &mut impl Read) -> Result<(Vec<u32>, Reuse)> {
    ensure!(read_array(input)? == *MAGIC, "it is not a saved prefix");
    let mut word = || read_array(input).map(u32::from_le_bytes);
    let version = word()?;
    ensure!(version == VERSION, "it has format version {version}, not {VERSION}");
    let reuse = *REUSE_CODES.get(word()? as usize).context("its kind is unknown")?;
    let tokens = (0..word()?).map(|_| word()).collect::<io::Result<_>>()?;
    Ok((tokens, reuse))
}

pub fn read(path: &Path, engine: &Engine) -> Result<Sequence> {
    let mut file = File::open(path)?;
    let body = file.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
    let mut sum = Summed::buffered(io::sink());
    io::copy(&mut (&file).take(body), &mut sum)?;
    sum.flush()?;
    let expected = u64::from_le_bytes(read_array(&mut file)?);
    ensure!(sum.get_ref().hash.digest() == expected, "its checksum is wrong");

    file.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, file.take(body));
    let (tokens, _) = read_header(&mut input)?;
    let sequence = engine.read_sequence(&mut input)?;
    ensure!(sequence.tokens() == tokens, "its state is of other tokens than its header names");
    Ok(sequence)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
