package display

import (
	"github.com/dustin/go-humanize"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// SizeHelp states what the units of a Size mean.
const SizeHelp = `Sizes: K, M, G, T (or KB, MB, GB, TB) are powers of 1000, and Ki, Mi, Gi, Ti (or KiB,
MiB, GiB, TiB) are powers of 1024, in any case. So 10G is 10,000,000,000 bytes, 10Gi
and "10 GiB" are 10,737,418,240, and 1.5gb is 1,500,000,000. A bare number is bytes.`

// Size is a number of bytes, and a flag that takes one as people type it.
type Size int64

// Set parses a size. It asks for the unit of a number that is too small to be meant as bytes.
func (s *Size) Set(text string) error {
	bytes, err := volume.ParseSizeWithUnit(text)
	if err == nil {
		*s = Size(bytes)
	}
	return err
}

// String rounds the size to a binary unit.
func (s Size) String() string {
	if s <= 0 {
		return "0"
	}
	return humanize.IBytes(uint64(s))
}

// Exact gives the size both rounded and in bytes.
func (s Size) Exact() string { return s.String() + " (" + humanize.Comma(int64(s)) + " bytes)" }

// Type names the flag's argument in help.
func (Size) Type() string { return "SIZE" }
