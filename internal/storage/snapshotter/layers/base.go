package layers

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// A base is two sparse files: the image, and the checksum of each of its blocks. A group is the blocks whose checksums
// fill one block. The root says which groups the base has, and any other is zeros. So a part of either file that is lost
// does not pass for zeros. Each checksum is stored XORed with its group's number, so a misplaced block does not either.
//
// The file of checksums begins with a block for its label: the last link that has been written into the base, behind its
// XXH64. A base whose label is not in a snapshot's chain has another content, even if it agrees with its own checksums.
const (
	imageSuffix, sumsSuffix = ".image", ".sums"

	groupBlocks = blocks.Size / 8
)

// groupSums has the checksums of one group.
type groupSums [groupBlocks]uint64

type base struct {
	image, sums *os.File
	groups      *blocks.Set
}

func openBase(dir, name string, groups *blocks.Set, flags int) (b *base, err error) {
	b = &base{groups: groups}
	if b.image, err = os.OpenFile(filepath.Join(dir, name+imageSuffix), flags, 0o600); err != nil {
		return nil, err
	}
	if b.sums, err = os.OpenFile(filepath.Join(dir, name+sumsSuffix), flags, 0o600); err != nil {
		return nil, errors.Join(err, b.image.Close())
	}
	return b, nil
}

// close may be called on nil. What counts has been synced.
func (b *base) close() {
	if b != nil {
		_, _ = b.image.Close(), b.sums.Close()
	}
}

// readPadded reads a file as if it went on with zeros.
func readPadded(file *os.File, into []byte, offset int64) error {
	n, err := file.ReadAt(into, offset)
	if clear(into[n:]); errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// checkLabel fails if the base belongs to none of some layers. A label that is damaged or half written says nothing.
func (b *base) checkLabel(chain []*layer) error {
	var label [64]byte
	if err := readPadded(b.sums, label[:], 0); err != nil {
		return err
	}
	link := bytes.TrimRight(label[8:], "\x00")
	if order.Uint64(label[:]) == xxhash.Sum64(link) && !slices.ContainsFunc(chain, func(l *layer) bool { return l.Link == string(link) }) {
		return errors.New("it is from another time, or of another chain")
	}
	return nil
}

// readSums may be called on nil, which is all zeros.
func (b *base) readSums(group int64, into *groupSums) error {
	if b == nil || !b.groups.Has(group) {
		for i := range into {
			into[i] = blocks.ZeroSum
		}
		return nil
	}
	var data [blocks.Size]byte
	err := readPadded(b.sums, data[:], (1+group)*blocks.Size)
	for i := range into {
		into[i] = order.Uint64(data[8*i:]) ^ uint64(group)
	}
	return err
}

// baseWriter writes blocks into a base in place.
type baseWriter struct {
	*base
	image *blocks.Output
	// editor writes the checksums, which are read again and so are not held back.
	editor tree.Editor

	group   int64 // the one in current, or -1
	current groupSums
}

// newBaseWriter labels a base with the link whose blocks it is about to get. The writer is not nil even with an error.
func newBaseWriter(ctx context.Context, b *base, link string, floor *tree.Floor) (*baseWriter, error) {
	w := &baseWriter{base: b, image: blocks.NewGrowingOutput(ctx, b.image, floor), editor: tree.NewEditor(b.sums, floor), group: -1}
	return w, w.editor.Write(b.sums, 0, append(order.AppendUint64(nil, xxhash.Sum64String(link)), link...))
}

// setSum notes a block's checksum, and writes those of the group before once it comes to another.
func (w *baseWriter) setSum(block int64, sum uint64) error {
	if group := block / groupBlocks; group != w.group {
		if err := w.flush(); err != nil {
			return err
		}
		if err := w.readSums(group, &w.current); err != nil {
			return err
		}
		w.group = group
		w.groups.Add(blocks.Run{First: group, Count: 1})
	}
	w.current[block%groupBlocks] = sum
	return nil
}

func (w *baseWriter) flush() error {
	if w.group < 0 {
		return nil
	}
	var data [blocks.Size]byte
	for i, sum := range w.current {
		order.PutUint64(data[8*i:], sum^uint64(w.group))
	}
	group := w.group
	w.group = -1
	return w.editor.Write(w.sums, (1+group)*blocks.Size, data[:])
}

func (w *baseWriter) Write(first int64, data []byte) error {
	for at := 0; at < len(data); at += blocks.Size {
		if err := w.setSum(first+int64(at/blocks.Size), blocks.Sum(data[at:at+blocks.Size])); err != nil {
			return err
		}
	}
	return w.image.Write(first, data)
}

func (w *baseWriter) Zero(r blocks.Run) error {
	for group := r.First / groupBlocks; group*groupBlocks < r.End(); group++ {
		if !w.groups.Has(group) {
			continue
		}
		for block := max(r.First, group*groupBlocks); block < min(r.End(), (group+1)*groupBlocks); block++ {
			if err := w.setSum(block, blocks.ZeroSum); err != nil {
				return err
			}
		}
	}
	return w.image.Zero(r)
}

// finish makes the base durable, and returns the index of its root.
func (w *baseWriter) finish() (index, error) {
	if err := w.flush(); err != nil {
		return index{}, err
	}
	return rootIndex(w.groups), errors.Join(w.image.Flush(), w.base.image.Sync(), w.sums.Sync())
}
