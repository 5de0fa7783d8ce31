package tree

import (
	"bytes"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

func TestAMapOfCountlessHolesIsBoundedAndLosesNoData(t *testing.T) {
	const count = pax.MaxExtents + 1000
	nth := func(i int64) pax.Extent { return pax.Extent{Offset: i/2<<20 + i%2*2*blockSize, Length: blockSize} }
	var list extentList
	for i := range int64(count) {
		list.add(nth(i))
	}
	rest := list.extents
	for i := range int64(count) {
		for rest[0].End() < nth(i).End() {
			rest = rest[1:]
		}
		if rest[0].Offset > nth(i).Offset {
			t.Fatalf("%v is not covered", nth(i))
		}
	}
	h := &pax.Header{Name: "f", Kind: unix.S_IFREG, Size: 1 << 40, Extents: list.extents}
	if h.DataBytes() > 2*count*blockSize {
		t.Errorf("large holes were given up too: %d bytes", h.DataBytes())
	}
	var archive bytes.Buffer
	w := pax.NewWriter(&archive)
	if err := w.WriteHeader(h); err != nil {
		t.Fatal(err)
	}
	if err := w.WriteData(zeros[:]); err != nil { // This pushes the map out of the writer's buffer.
		t.Fatal(err)
	}
	if got, err := pax.NewReader(&archive).Next(); err != nil || !slices.Equal(got.Extents, h.Extents) {
		t.Errorf("the map did not survive an archive: %v", err)
	}
}
