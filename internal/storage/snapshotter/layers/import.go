package layers

import (
	"bufio"
	"context"
	"errors"
	"io"
	"path/filepath"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
)

// A snapshot goes to another home in two steps. First comes its offer: one byte that says whether a scope follows, the
// scope, and the checksums of the snapshot within it. Outside the scope, the snapshot is like the receiver's head. The
// receiver finds most blocks in its own copy of the volume, and then asks for the rest.

func (s *Snapshotter) Offer(ctx context.Context, src *transfer.Source, theirHead string, w io.Writer) error {
	if !src.IsLayered() {
		image, err := src.OpenImage()
		if err != nil {
			return err
		}
		defer func() { _ = image.Close() }()
		if err := writeScope(w, nil); err != nil {
			return err
		}
		return blocks.WriteChecksumsOf(ctx, w, image, blocks.Gentle)
	}
	var scope *blocks.Set
	var v *view
	err := s.withLayer(src.Storage.Path, func(ls *listing, l *layer) (err error) {
		scope, _ = ls.between(l, theirHead) // Damage to a later layer does not concern this one.
		v, err = ls.open(l, scope)
		return err
	})
	if err != nil {
		return err
	}
	defer func() { _ = v.Close() }()
	sums, err := v.checksums(ctx, scope)
	if err == nil {
		err = writeScope(w, scope)
	}
	if err != nil {
		return err
	}
	return blocks.WriteChecksums(w, sums)
}

func writeScope(w io.Writer, scope *blocks.Set) error {
	if scope == nil {
		_, err := w.Write([]byte{0})
		return err
	}
	if _, err := w.Write([]byte{1}); err != nil {
		return err
	}
	return blocks.WriteSet(w, scope)
}

func readScope(r *bufio.Reader) (*blocks.Set, error) {
	if hasScope, err := r.ReadByte(); err != nil || hasScope == 0 {
		return nil, err
	}
	return blocks.ReadSet(r)
}

func (s *Snapshotter) Import(caller context.Context, to snapshotter.Target, imageBytes int64, local *transfer.Read, from snapshotter.Holder) error {
	ctx, giveWay := context.WithCancelCause(caller)
	defer giveWay(nil)
	a, err := s.beginAppend(ctx, to)
	if err != nil {
		return err
	}
	defer a.Close()
	s.imports.Store(filepath.Dir(to.Path), giveWay)
	defer s.imports.Delete(filepath.Dir(to.Path))

	m := &importing{appender: a, local: blocks.Empty{}, differing: new(blocks.Set), missing: new(blocks.Set)}
	var head string
	if local != nil {
		m.local = local.Image
	}
	// Without a bookmark, the whole of the local image is compared, which makes one.
	if local != nil && a.parent != nil {
		if changed := local.Since(bookmarkOf(a.parent.Snapshot)); changed != nil {
			head, m.differing = a.parent.Snapshot, changed
		}
	}
	err = from.Offer(ctx, head, func(offer io.Reader) error { return m.takeLocal(ctx, bufio.NewReader(offer)) })
	if err == nil {
		err = m.fetchMissing(ctx, from)
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return err
	}
	if local != nil {
		_ = local.Keep(bookmarkOf(a.header.Snapshot), m.differing) // The layer is right all the same, since each block was checked.
	}
	return a.commit(imageBytes)
}

// importing is one run of Import.
type importing struct {
	*appender
	local blocks.Image
	// differing has the blocks in which the local image may differ from the snapshot, and missing those that the layer lacks.
	differing, missing *blocks.Set
}

// takeLocal writes the blocks of an offer that are zeros or that the local image has.
func (m *importing) takeLocal(ctx context.Context, offer *bufio.Reader) error {
	scope, err := readScope(offer)
	if err != nil {
		return err
	}
	want, finish, err := blocks.ReadChecksums(offer)
	if err != nil {
		return err
	}
	isInParent := func(blocks.Match) (bool, error) { return false, nil }
	zeros := scope
	if scope == nil {
		had, closeParent, err := m.parentsChecksums(ctx)
		if err != nil {
			return err
		}
		defer closeParent()
		isInParent = func(match blocks.Match) (bool, error) {
			sum, err := had.Of(match.Block)
			return sum == match.Want, err
		}
		if scope, err = blocks.DataOf(ctx, m.local); err != nil {
			return err
		}
		zeros, m.differing = had.Data, new(blocks.Set)
		scope.Union(want.Data)
	}
	for r := range zeros.Clone().Subtract(want.Data).Runs() {
		if err := m.Zero(r); err != nil {
			return err
		}
	}
	m.differing.Subtract(scope)
	err = blocks.Compare(ctx, m.local, scope, want, blocks.Fast, func(match blocks.Match) error {
		one := blocks.Run{First: match.Block, Count: 1}
		if match.Has != match.Want {
			m.differing.Add(one)
		}
		if !want.Data.Has(match.Block) {
			return nil
		}
		switch isThere, err := isInParent(match); {
		case err != nil || isThere:
			return err
		case match.Want == blocks.ZeroSum:
			return m.Zero(one)
		case match.Has == match.Want:
			return m.Write(match.Block, match.Data)
		}
		m.missing.Add(one)
		return nil
	})
	if err != nil {
		return err
	}
	return finish()
}

// requestBlocks is how wide a part of the image one request is for, which keeps its set to about a MiB.
const requestBlocks = 8 << 20

func (m *importing) fetchMissing(ctx context.Context, from snapshotter.Holder) error {
	for first := int64(0); !m.missing.IsEmpty(); first += requestBlocks {
		part := blocks.SetOf(blocks.Run{First: first, Count: requestBlocks}).Intersect(m.missing)
		if part.IsEmpty() {
			continue
		}
		m.missing.Subtract(part)
		lacking := part.Clone()
		err := from.Blocks(ctx, part, func(stream io.Reader) error { return delta.ReceiveBlocks(ctx, stream, counted{m.Writer, lacking}) })
		if err != nil {
			return err
		} else if !lacking.IsEmpty() {
			return errors.New("the other home has not sent all blocks of the snapshot: see that node's log")
		}
	}
	return nil
}

// counted is a writer that takes the blocks which it is given out of a set.
type counted struct {
	blocks.Writer
	lacking *blocks.Set
}

func (c counted) Write(first int64, data []byte) error {
	c.lacking.Remove(blocks.Run{First: first, Count: int64(len(data) / blocks.Size)})
	return c.Writer.Write(first, data)
}
