//! A file's format, by its first bytes. Names and media types are too often wrong to be asked.

use anyhow::{Result, bail, ensure};
use image::ImageFormat::{self, Gif, Jpeg, Png, WebP};

const READABLE: &str = "PNG, JPEG, WebP or GIF";

/// Formats that people take for images, and that the `image` crate does not recognise.
const SIGNATURES: [(&[u8], &str); 6] = [
    (b"%PDF", "PDF"),
    (b"8BPS", "Photoshop"),
    (b"\xff\x0a", "JPEG XL"),
    (b"\0\0\0\x0cJXL ", "JPEG XL"),
    (b"\0\0\0\x0cjP  ", "JPEG 2000"),
    (b"\x1a\x45\xdf\xa3", "WebM video"),
];

/// The format of a file that can be decoded. Any other is refused by name.
pub(crate) fn recognise(bytes: &[u8]) -> Result<ImageFormat> {
    ensure!(!bytes.is_empty(), "the image is empty; give a {READABLE} file");
    let known = match image::guess_format(bytes) {
        Ok(format @ (Png | Jpeg | WebP | Gif)) => return Ok(format),
        other => other.ok().map(|format| format!("{format:?}").to_uppercase()),
    };
    match other_name(bytes).or(known.as_deref()) {
        Some(name) => bail!("the image is in {name} format; save it as {READABLE}"),
        None => bail!("the data is not an image in a known format; give a {READABLE} file"),
    }
}

fn other_name(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(1024)];
    if start.get(4..8) == Some(b"ftyp") {
        let brands = String::from_utf8_lossy(&start[8..start.len().min(32)]);
        let families = [("avi", "AVIF"), ("hei", "HEIC"), ("hev", "HEIC"), ("mif1", "HEIF")];
        let family = families.into_iter().find(|(brand, _)| brands.contains(brand));
        return Some(family.map_or("MP4 or QuickTime video", |(_, name)| name));
    }
    let signed = SIGNATURES.into_iter().find(|(signature, _)| start.starts_with(signature));
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let markup = [("<html", "HTML"), ("<!doctype html", "HTML"), ("<svg", "SVG")];
    let marked = markup.into_iter().find(|(tag, _)| text.contains(tag));
    signed.map(|(_, name)| name).or(marked.map(|(_, name)| name))
}
