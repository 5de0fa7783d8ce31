package archive

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

func TestTheSizeForADirectory(t *testing.T) {
	const gib = 1 << 30
	for usage, want := range map[tree.Usage]int64{
		{Bytes: 4096, Inodes: 1}:          gib,
		{Bytes: gib, Inodes: 10}:          2 * gib,
		{Bytes: 100 * gib, Inodes: 10}:    150 * gib,
		{Bytes: 1 << 20, Inodes: 1 << 20}: 24 * gib, // Empty files need inodes.
	} {
		if got := sizeFor(usage); got != want {
			t.Errorf("%+v gets %d bytes, want %d", usage, got, want)
		}
	}
}
