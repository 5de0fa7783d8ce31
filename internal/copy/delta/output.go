package delta

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// An output is told what differs between two moments. Send, Size and Equal differ only in their outputs.
type output interface {
	put(r record) error
	// content takes a regular file, which may or may not have changed.
	content(ctx context.Context, c change) error
	// compare returns errDifferent if a regular file is worth giving to content.
	compare(ctx context.Context, c change) error
	// reached notes that all before a position has been given.
	reached(position int64) error
}

// estimate is the output that counts bytes.
type estimate struct{ bytes int64 }

func (e *estimate) put(r record) error {
	e.bytes += headerSize + int64(len(r.payload)) + sumSize
	return nil
}

func (e *estimate) content(ctx context.Context, c change) error {
	e.bytes += headerSize + sumSize
	return c.ranges(ctx, func(d tree.Difference) error {
		if d.Zeros {
			e.bytes += headerSize + 8 + sumSize
		} else {
			e.bytes += d.Length + (1+d.Length/maxPayload)*(headerSize+sumSize)
		}
		return nil
	})
}

func (*estimate) compare(ctx context.Context, c change) error {
	return c.ranges(ctx, func(tree.Difference) error { return errDifferent })
}

func (*estimate) reached(int64) error { return nil }

// comparison is the output that ends with errDifferent at the first difference.
type comparison struct{}

func (comparison) put(r record) error {
	if r.kind == beginImage || r.kind == beginTree || r.kind == end {
		return nil
	}
	return errDifferent
}

func (comparison) content(ctx context.Context, c change) error { return c.compare(ctx) }
func (comparison) compare(ctx context.Context, c change) error { return c.compare(ctx) }
func (comparison) reached(int64) error                         { return nil }
