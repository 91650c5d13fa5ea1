use std::io::Cursor;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use coli_testkit::gguf::Gguf;
use coli_testkit::{fixture, fuzz};
use image::ImageFormat;
use serde_json::{Value, json};

use super::*;
use crate::decode::Decoded;
use crate::settings::Settings;
use crate::size::{Fit, Rule, Size};

const QWEN: Rule = Rule { fit: Fit::Stretch, step: 32, least: 65_536, most: 16_777_216 };
const GLM: Rule = Rule { fit: Fit::Pad, step: 28, least: 16 * 784, most: 8000 * 784 };

fn json_fixture(name: &str) -> Vec<Value> {
    coli_host::json::read(&fixture(name)).unwrap()
}

fn bytes_of(value: &Value) -> Vec<u8> {
    STANDARD.decode(value.as_str().unwrap()).unwrap()
}

fn sample(name: &str) -> Vec<u8> {
    let files = json_fixture("images/files.json");
    bytes_of(&files.iter().find(|file| file["name"] == name).unwrap()["file"])
}

fn size_of_json(value: &Value) -> Size {
    let [width, height] = serde_json::from_value(value.clone()).unwrap();
    Size { height, width }
}

fn processor(model: &str) -> Processor {
    Processor::open(&fixture(model), None).unwrap().unwrap()
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    Image::new(bytes.into()).unwrap_err().to_string()
}

fn upright(image: &Image) -> Vec<u8> {
    let (decoded, mut pixels) = (Decoded::new(image).unwrap(), Vec::new());
    pixels.resize(image.width() * image.height(), [0; 3]);
    pixels.chunks_mut(image.width()).enumerate().for_each(|(y, row)| decoded.row(y, row));
    pixels.into_flattened()
}

/// A GIF's header with this size, which no pixels follow.
fn claim(width: u16, height: u16) -> Vec<u8> {
    let mut bytes = sample("palette.gif");
    bytes[6..10].copy_from_slice(&[width.to_le_bytes(), height.to_le_bytes()].concat());
    bytes
}

#[test]
fn the_fixtures_pixels_equal_the_references() {
    for model in ["qwen3.6-vision", "qwen3.8-flash-next-vision", "glm-5.3-flash-vision"] {
        let (processor, mut values) = (processor(model), Vec::new());
        let grids = json_fixture(&format!("{model}/grids.json"));
        for (name, grid) in ["a.png", "b.png"].into_iter().zip(grids) {
            let image = Image::read(&fixture(model).join(name)).unwrap();
            let prepared = processor.prepare(&image, &Unlimited).unwrap();
            assert_eq!(json!([1, prepared.grid.rows, prepared.grid.columns]), grid, "{model}");
            let patches = processor.patches(&prepared, &Unlimited).unwrap();
            // The second time, the pixels no longer wait.
            assert!(patches == processor.patches(&prepared, &Unlimited).unwrap());
            values.extend(patches.into_iter().flat_map(f32::to_le_bytes));
        }
        assert!(values == std::fs::read(fixture(model).join("pixels.f32")).unwrap(), "{model}");
    }
}

#[test]
fn resizing_gives_pillows_bytes() {
    for case in json_fixture("images/resized.json") {
        let (from, to) = (size_of_json(&case["from"]), size_of_json(&case["to"]));
        let mut state = case["seed"].as_u64().unwrap() as u32;
        let mut next = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        };
        let noise: Vec<[u8; 3]> = (0..from.area()).map(|_| [(); 3].map(&mut next)).collect();
        let resized = resize::resize(from, to, |y, row| {
            row.copy_from_slice(&noise[y * from.width..][..from.width]);
        });
        let digest = format!("{:032x}", file::digest(&[resized.as_flattened()]));
        assert_eq!(digest, case["sha256"], "{case}");
    }
}

#[test]
fn files_in_every_form_show_what_pillow_shows() {
    for case in json_fixture("images/files.json") {
        let name = case["name"].as_str().unwrap();
        let image = Image::new(bytes_of(&case["file"])).unwrap();
        assert_eq!(json!([image.width(), image.height()]), case["size"], "{name}");
        let pairs = upright(&image).into_iter().zip(bytes_of(&case["pixels"]));
        let worst = pairs.map(|(ours, theirs)| ours.abs_diff(theirs)).max().unwrap();
        // JPEG leaves the rounding of its transform and of its colours to the decoder.
        let allowed = if image.media_type() == "image/jpeg" { 3 } else { 0 };
        assert!(worst <= allowed, "{name} is off by {worst}");
    }
}

#[test]
fn sixteen_bits_with_alpha_are_laid_over_white() {
    let samples = vec![0x8080, 0, 0xffff, 0xffff, 0, 0x4040, 0xffff, 0x8080];
    let wide = image::ImageBuffer::<image::Rgba<u16>, _>::from_raw(2, 1, samples).unwrap();
    let mut file = Cursor::new(Vec::new());
    wide.write_to(&mut file, ImageFormat::Png).unwrap();
    assert_eq!(upright(&Image::new(file.into_inner()).unwrap()), [128, 0, 255, 127, 159, 255]);
}

#[test]
fn sizes_follow_the_published_rules() {
    let sides = |size: Size| (size.height, size.width);
    for (image, qwen, content, canvas) in [
        ((50, 100), (192, 384), (84, 168), (84, 168)),
        ((720, 1280), (704, 1280), (720, 1280), (728, 1288)),
        ((3024, 4032), (3008, 4032), (2156, 2874), (2156, 2884)),
    ] {
        let image = Size { height: image.0, width: image.1 };
        assert_eq!(sides(QWEN.layout(image, usize::MAX).unwrap().content), qwen);
        let layout = GLM.layout(image, usize::MAX).unwrap();
        assert_eq!((sides(layout.content), sides(layout.canvas)), (content, canvas));
    }
    let strip = QWEN.layout(Size { height: 10, width: 2001 }, usize::MAX);
    assert!(strip.unwrap_err().to_string().contains("too narrow"));
}

#[test]
fn no_image_passes_the_limit_on_tokens() {
    let sides = [1, 2, 27, 33, 200, 719, 4032, 65_535];
    for (height, width) in sides.into_iter().flat_map(|height| sides.map(|width| (height, width))) {
        for (rule, tokens) in [1, 10, 64, 1280].into_iter().flat_map(|n| [(QWEN, n), (GLM, n)]) {
            let limit = tokens * rule.step * rule.step;
            let Ok(layout) = rule.layout(Size { height, width }, limit) else { continue };
            let (content, canvas) = (layout.content, layout.canvas);
            assert!(content.area() > 0 && canvas.area() <= limit, "{height} x {width}: {layout:?}");
            assert_eq!((canvas.height % rule.step, canvas.width % rule.step), (0, 0));
        }
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    let starts: [(&[u8], &str); 11] = [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0isommp42", "MP4"),
        (b"BM6\0\0\0\0\0", "BMP"),
        (b"II*\0\x08\0\0\0", "TIFF"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\xff\x0a\xfa", "JPEG XL"),
        (b"<?xml version=\"1.0\"?>\n<svg xmlns=\"\">", "SVG"),
        (b"<!DOCTYPE html><svg>", "HTML"),
        (b"hello", "not an image"),
        (b"", "empty"),
    ];
    for (start, name) in starts {
        assert!(refusal(start).contains(name), "{}", refusal(start));
    }
}

#[test]
fn limits_are_checked_from_the_header() {
    let photo = Image::new(claim(8160, 6144)).unwrap();
    assert!(refusal(claim(65_535, 65_535)).contains("65535 x 65535 pixels, and the limit is 80"));
    let mut jpeg = sample("baseline.jpeg");
    let frame = jpeg.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].fill(0xf0);
    assert!(refusal(jpeg).contains("61680 x 61680"));
    assert!(refusal(vec![0; MAX_BYTES + 1]).contains("64 MB"));

    let together = |image: &Image, count| check_together(&vec![image.clone(); count]);
    assert!(together(&photo, 19).is_ok());
    assert!(together(&photo, 20).unwrap_err().to_string().contains("1003 megapixels"));
    let dot = Image::new(claim(1, 1)).unwrap();
    assert!(together(&dot, MAX_IMAGES).is_ok() && together(&dot, MAX_IMAGES + 1).is_err());
}

#[test]
fn a_file_that_was_cut_short_is_refused() {
    let processor = processor("qwen3.6-vision");
    for name in ["baseline.jpeg", "progressive.jpeg", "alpha.png", "alpha.webp", "palette.gif"] {
        let mut bytes = sample(name);
        bytes.truncate(bytes.len() - 40);
        let prepared = Image::new(bytes).and_then(|image| processor.prepare(&image, &Unlimited));
        assert!(prepared.is_err(), "{name}");
    }
}

#[test]
fn base64_is_read_as_clients_write_it_and_places_are_refused() {
    let bytes = sample("baseline.jpeg");
    let (image, plain) = (Image::new(bytes.clone()).unwrap(), STANDARD.encode(&bytes));
    assert_eq!(image.to_data_url(), format!("data:image/jpeg;base64,{plain}"));
    let lines: Vec<_> = plain.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
    let mislabelled = format!("DATA:image/png;charset=utf-8;BASE64,{plain}\n");
    for text in [lines.join("\r\n"), URL_SAFE_NO_PAD.encode(&bytes), mislabelled, plain.clone()] {
        assert_eq!(Image::from_base64(&text).unwrap(), image);
    }
    for place in ["https://example.com/a", "file:///a", "/tmp/shot", "a.png", "C:\\a", "~/a"] {
        assert!(Image::from_base64(place).unwrap_err().to_string().contains("fetches no URL"));
    }
    for broken in ["data:image/svg+xml,<svg/>", "data:image/png;base64,!!", "data:"] {
        assert!(Image::from_base64(broken).unwrap_err().to_string().contains("base64"));
    }
}

/// Counts what is out on loan, and all that ever was.
#[derive(Default)]
struct Ledger {
    ceiling: u64,
    lent: AtomicU64,
    ever: AtomicU64,
}

impl Memory for Ledger {
    fn take(&self, bytes: u64) -> Result<()> {
        ensure!(self.lent.load(Relaxed) + bytes <= self.ceiling, "no room");
        self.lent.fetch_add(bytes, Relaxed);
        self.ever.fetch_add(bytes, Relaxed);
        Ok(())
    }

    fn give_back(&self, bytes: u64) {
        self.lent.fetch_sub(bytes, Relaxed);
    }
}

#[test]
fn decoding_borrows_memory_and_happens_once() {
    let (processor, ledger) =
        (processor("qwen3.6-vision"), Ledger { ceiling: 100_000_000, ..Ledger::default() });
    let photo = Image::new(claim(8160, 6144)).unwrap();
    assert!(format!("{:#}", processor.prepare(&photo, &ledger).unwrap_err()).contains("no room"));

    let prepare = |name| processor.prepare(&Image::new(sample(name)).unwrap(), &ledger).unwrap();
    let first = prepare("orientation-1.png");
    let borrowed = ledger.ever.load(Relaxed);
    assert_eq!(prepare("orientation-1.png"), first);
    processor.patches(&first, &ledger).unwrap();
    assert!(borrowed > 0);
    assert_eq!((ledger.ever.load(Relaxed), ledger.lent.load(Relaxed)), (borrowed, 0));

    let is_decoded = |salt| {
        let mut image = Image::new(sample("orientation-1.png")).unwrap();
        let before = ledger.ever.load(Relaxed);
        image.salt(salt);
        assert_eq!(processor.prepare(&image, &ledger).unwrap().hash, first.hash);
        ledger.ever.load(Relaxed) > before
    };
    assert_eq!(["one", "one", "two"].map(is_decoded), [true, false, true]);

    // The hash is of the pixels, and not of the file or the size.
    assert_eq!(prepare("animated.webp").hash, first.hash);
    assert_ne!(prepare("orientation-2.png").hash, first.hash);
}

#[test]
fn each_placeholder_grows_to_its_images_tokens() {
    let processor = processor("qwen3.6-vision");
    let images = ["a.png", "b.png"].map(|name| fixture("qwen3.6-vision").join(name));
    let images = images.map(|path| Image::read(&path).unwrap());
    let [a, b] = [0, 1].map(|i| processor.grid(&images[i]).unwrap().tokens());
    let (tokens, spans) = processor.expand(&[9, 1, 9], 9, &images, &Unlimited).unwrap();
    assert_eq!(tokens, [vec![9; a], vec![1], vec![9; b]].concat());
    assert_eq!([spans[0].range(), spans[1].range()], [0..a, a + 1..a + 1 + b]);
    assert_eq!(processor.expanded_len(&[9, 1, 9], &images).unwrap(), tokens.len());
    let uneven = processor.expand(&[9, 1], 9, &images, &Unlimited).unwrap_err();
    assert!(uneven.to_string().contains("(token 9) for each image: it has 1 and needs 2"));
}

#[test]
fn damage_that_shows_only_in_decoding_is_blamed_on_its_file() {
    let whole = std::fs::read(fixture("qwen3.6-vision/a.png")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let (file, half) = (folder.path().join("shot.png"), &whole[..whole.len() / 2]);
    std::fs::write(&file, half).unwrap();
    let error = |image: Result<Image>| {
        let images = [image.unwrap()];
        processor("qwen3.6-vision").expand(&[9], 9, &images, &Unlimited).unwrap_err().to_string()
    };
    assert!(error(Image::read(&file)).ends_with("shot.png"));
    assert_eq!(error(Image::new(half.to_vec())), "image 1 of 1");
}

#[test]
fn settings_come_from_json_or_from_an_mmproj_file() {
    let folder = tempfile::tempdir().unwrap();
    let rule = |path: &Path| Settings::find(path).map(|found| found.map(|settings| settings.rule));
    assert_eq!(rule(folder.path()).unwrap(), None);

    let half = [0.5; 3];
    let mut older = json!({
        "min_pixels": 65_536, "max_pixels": 16_777_216, "patch_size": 16,
        "image_mean": half, "image_std": half,
    });
    let file = folder.path().join("preprocessor_config.json");
    std::fs::write(&file, older.to_string()).unwrap();
    assert_eq!(rule(folder.path()).unwrap(), Some(QWEN));
    (older["merge_size"], older["patch_size"]) = (2.0.into(), 16.0.into());
    std::fs::write(&file, older.to_string()).unwrap();
    assert_eq!(rule(folder.path()).unwrap(), Some(QWEN));
    older["merge_size"] = 3.into();
    std::fs::write(&file, older.to_string()).unwrap();
    assert!(format!("{:#}", rule(folder.path()).unwrap_err()).contains("merge_size is 3"));

    let file = folder.path().join("mmproj.gguf");
    for (projector, side, expected) in [("qwen3vl_merger", 16, QWEN), ("glm5next", 14, GLM)] {
        let keys = json!({
            "clip.projector_type": projector, "clip.vision.patch_size": side,
            "clip.vision.image_mean": half, "clip.vision.image_std": half,
        });
        std::fs::write(&file, Gguf::new(keys, Vec::new()).bytes()).unwrap();
        assert_eq!(rule(&file).unwrap(), Some(expected));
    }
}

#[test]
fn fuzzed_files_never_panic() {
    let ledger = Ledger { ceiling: 20_000_000, ..Ledger::default() };
    let processor = processor("glm-5.3-flash-vision");
    let samples = json_fixture("images/files.json").into_iter().map(|case| bytes_of(&case["file"]));
    fuzz::run(1000, samples, |bytes| {
        let prepared =
            Image::new(bytes.into()).and_then(|image| processor.prepare(&image, &ledger));
        prepared.and_then(|prepared| processor.patches(&prepared, &ledger)).is_ok()
    });
}
