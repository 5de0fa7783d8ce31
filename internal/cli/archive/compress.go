package archive

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mholt/archives"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// compression is one way to store a tar archive.
type compression struct {
	name     string
	suffixes []string
	codec    archives.Compressor // nil for none
}

var compressions = []compression{
	{"none", nil, nil},
	{"gzip", []string{".gz", ".tgz"}, archives.Gz{}},
	{"zstd", []string{".zst", ".zstd", ".tzst"}, archives.Zstd{}},
	{"xz", []string{".xz", ".txz"}, archives.Xz{}},
	{"bzip2", []string{".bz2", ".tbz", ".tbz2"}, archives.Bz2{}},
}

// otherSuffixes promise a format that an export does not write.
var otherSuffixes = []string{".zip", ".7z", ".rar", ".lz", ".lz4", ".lzma", ".lzo", ".br", ".z"}

// compressorFor returns the compressor that --compress names, or else the file's suffix. It is nil for none.
func compressorFor(name, path string) (archives.Compressor, error) {
	suffix := strings.ToLower(filepath.Ext(path))
	for _, c := range compressions {
		if c.name == name || name == "" && slices.Contains(c.suffixes, suffix) {
			return c.codec, nil
		}
	}
	switch {
	case name != "":
		return nil, exit.Errorf(exit.Invalid, "--compress is %q: give gzip, zstd, xz, bzip2 or none", name)
	case slices.Contains(otherSuffixes, suffix):
		return nil, exit.Errorf(exit.Invalid, "an export is a tar archive, not a %s file: end the name in .tar, .tar.gz, .tar.zst, .tar.xz or .tar.bz2", suffix[1:])
	}
	return nil, nil
}

// decompress returns the tar archive in a stream. What it does not know, it leaves to the driver to judge.
func decompress(ctx context.Context, file io.Reader) (io.Reader, error) {
	format, stream, err := archives.Identify(ctx, "", file)
	if stream == nil {
		return nil, err
	}
	if both, ok := format.(archives.CompressedArchive); ok {
		format = both.Compression
	}
	switch format := format.(type) {
	case archives.Gz, archives.Zstd, archives.Xz, archives.Bz2:
		// bsdtar fills its last block with zeros. Adding some gives that padding one error, however short it is.
		plain, err := format.(archives.Decompressor).OpenReader(io.MultiReader(stream, bytes.NewReader(make([]byte, 16))))
		return unpadded{plain}, err
	case archives.Zip, archives.SevenZip, archives.Rar, archives.Lz4, archives.Lzip:
		return nil, fmt.Errorf("it is a %s file: unpack it, and give a tar archive that is plain or compressed by gzip, zstd, xz or bzip2", format.Extension()[1:])
	}
	return stream, nil
}

// unpadded ends where whole compressed parts, with good checksums, are followed by something that is no such part.
// If the archive is not complete by then, the driver refuses it.
type unpadded struct{ io.Reader }

func (u unpadded) Read(into []byte) (int, error) {
	n, err := u.Reader.Read(into)
	if errors.Is(err, gzip.ErrHeader) || errors.Is(err, zstd.ErrMagicMismatch) || err != nil && strings.HasSuffix(err.Error(), "invalid stream magic") {
		err = io.EOF
	}
	return n, err
}
