package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dsnet/compress/bzip2"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	xzreader "github.com/mikelolasagasti/xz"
	xzwriter "github.com/ulikunitz/xz"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

type compressor func(io.Writer) (io.WriteCloser, error)

// codec is one way to compress a tar archive.
type codec struct {
	name, magic string
	suffixes    []string
	writer      compressor
	reader      func(io.Reader) (io.Reader, error)
}

var codecs = []codec{{
	"gzip", "\x1f\x8b", []string{".gz", ".tgz"},
	func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil },
	func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
}, {
	"zstd", "\x28\xb5\x2f\xfd", []string{".zst", ".zstd", ".tzst"},
	func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) },
	func(r io.Reader) (io.Reader, error) { return zstd.NewReader(r) },
}, {
	// The package that writes xz reads it too, but lacks the filters that the xz command can use.
	"xz", "\xfd7zXZ\x00", []string{".xz", ".txz"},
	func(w io.Writer) (io.WriteCloser, error) { return xzwriter.NewWriter(w) },
	func(r io.Reader) (io.Reader, error) { return xzreader.NewReader(r, 0) },
}, {
	"bzip2", "BZh", []string{".bz2", ".tbz", ".tbz2"},
	func(w io.Writer) (io.WriteCloser, error) { return bzip2.NewWriter(w, nil) },
	func(r io.Reader) (io.Reader, error) { return bzip2.NewReader(r, nil) },
}}

// These formats are refused by name: by their suffix in an export, and by their first bytes in an import.
var (
	otherSuffixes = []string{".zip", ".7z", ".rar", ".lz", ".lz4", ".lzma", ".lzo", ".br", ".z"}
	otherMagic    = map[string]string{
		"PK\x03\x04": "zip", "PK\x05\x06": "zip", "7z\xbc\xaf\x27\x1c": "7z", "Rar!\x1a\x07": "rar", "\x04\x22\x4d\x18": "lz4", "LZIP\x01": "lz",
	}
)

// compressorFor returns the compressor that --compress names, or else the file's suffix. It is nil for none.
func compressorFor(name, path string) (compressor, error) {
	suffix := strings.ToLower(filepath.Ext(path))
	for _, c := range codecs {
		if c.name == name || name == "" && slices.Contains(c.suffixes, suffix) {
			return c.writer, nil
		}
	}
	switch {
	case name != "" && name != "none":
		return nil, exit.Errorf(exit.Invalid, "--compress is %q: give gzip, zstd, xz, bzip2 or none", name)
	case name == "" && slices.Contains(otherSuffixes, suffix):
		return nil, exit.Errorf(exit.Invalid, "an export is a tar archive, not a %s file: end the name in .tar, .tar.gz, .tar.zst, .tar.xz or .tar.bz2", suffix[1:])
	}
	return nil, nil
}

// decompress returns the tar archive in a stream. An unknown format is passed on, for the driver to judge.
func decompress(file io.Reader) (io.Reader, error) {
	const tarHeaderBytes = 512
	stream := bufio.NewReader(file)
	head, err := stream.Peek(tarHeaderBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	// A plain archive begins with a file's name, which may look like a codec's magic number.
	if _, err := tar.NewReader(bytes.NewReader(head)).Next(); len(head) == tarHeaderBytes && !errors.Is(err, tar.ErrHeader) {
		return stream, nil
	}
	for _, c := range codecs {
		if bytes.HasPrefix(head, []byte(c.magic)) {
			// bsdtar fills its last block with zeros. Adding some gives that padding one error, however short it is.
			plain, err := c.reader(io.MultiReader(stream, bytes.NewReader(make([]byte, 16))))
			return unpadded{plain}, err
		}
	}
	for magic, name := range otherMagic {
		if bytes.HasPrefix(head, []byte(magic)) {
			return nil, fmt.Errorf("it is a %s file: unpack it, and give a tar archive that is plain or compressed by gzip, zstd, xz or bzip2", name)
		}
	}
	return stream, nil
}

// unpadded treats what follows the last whole compressed stream as the end of the file. If the archive is not complete
// by then, the driver refuses it.
type unpadded struct{ io.Reader }

func (u unpadded) Read(into []byte) (int, error) {
	n, err := u.Reader.Read(into)
	if errors.Is(err, gzip.ErrHeader) || errors.Is(err, zstd.ErrMagicMismatch) || err != nil && strings.HasSuffix(err.Error(), "invalid stream magic") {
		err = io.EOF
	}
	return n, err
}
