package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"slices"
)

// The layout of bbolt's pages, in its file format 2.
const (
	headerBytes  = 16 // of a page: ID, type, count, overflow
	elementBytes = 16
	bucketBytes  = 16 // root page and sequence; an inline page follows if the root is 0

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketFlag   = 0x01
	longFreelist = 0xffff // the count is then the first element

	metaRoot, metaFreelist, metaPages, metaTransaction, metaChecksum = 16, 32, 40, 48, 56
)

var order = binary.NativeEndian

// pageChecker makes sure that a file's pages point only inside themselves and the file, and form a tree.
// bbolt trusts all that, even in its own check: it would fault, loop or run out of memory.
type pageChecker struct {
	file     io.ReaderAt
	pageSize uint64
	seen     []bool // by page ID
}

func checkPages(path string, pageSize int) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	c := &pageChecker{file: file, pageSize: uint64(pageSize)}
	meta, err := c.newestMeta()
	if err != nil {
		return err
	}
	pages := order.Uint64(meta[metaPages:])
	if pages > uint64(info.Size())/c.pageSize {
		return fmt.Errorf("it is cut off at %d bytes", info.Size())
	}
	c.seen = make([]bool, pages)
	if err := c.freelist(order.Uint64(meta[metaFreelist:])); err != nil {
		return err
	}
	return c.tree(order.Uint64(meta[metaRoot:]))
}

// newestMeta wants both meta pages sound. bbolt would quietly use the older one, and so lose the last
// commit. A power cut cannot tear one, since it lies within a sector.
func (c *pageChecker) newestMeta() (newest []byte, err error) {
	for id := range uint64(2) {
		meta := make([]byte, metaChecksum+8)
		if _, err := c.file.ReadAt(meta, int64(id*c.pageSize+headerBytes)); err != nil {
			return nil, err
		}
		sum := fnv.New64a()
		_, _ = sum.Write(meta[:metaChecksum])
		if sum.Sum64() != order.Uint64(meta[metaChecksum:]) {
			return nil, fmt.Errorf("meta page %d fails its checksum", id)
		}
		if newest == nil || order.Uint64(meta[metaTransaction:]) > order.Uint64(newest[metaTransaction:]) {
			newest = meta
		}
	}
	return newest, nil
}

// read returns a page with its overflow, once.
func (c *pageChecker) read(id uint64) ([]byte, error) {
	if id >= uint64(len(c.seen)) || c.seen[id] {
		return nil, fmt.Errorf("page %d is outside the file, or used twice", id)
	}
	c.seen[id] = true
	page := make([]byte, c.pageSize)
	if _, err := c.file.ReadAt(page, int64(id*c.pageSize)); err != nil {
		return nil, err
	}
	overflow := uint64(order.Uint32(page[12:]))
	if order.Uint64(page) != id || id+overflow >= uint64(len(c.seen)) {
		return nil, fmt.Errorf("page %d has a bad header", id)
	}
	if overflow == 0 {
		return page, nil
	}
	page = slices.Concat(page, make([]byte, overflow*c.pageSize))
	_, err := c.file.ReadAt(page[c.pageSize:], int64((id+1)*c.pageSize))
	return page, err
}

func (c *pageChecker) freelist(id uint64) error {
	page, err := c.read(id)
	if err != nil {
		return err
	}
	count, ids := uint64(order.Uint16(page[10:])), page[headerBytes:]
	if count == longFreelist {
		count, ids = order.Uint64(ids), ids[8:]
	}
	sound := order.Uint16(page[8:]) == freelistPage && count <= uint64(len(ids)/8)
	for i := uint64(0); sound && i < count; i++ {
		sound = order.Uint64(ids[8*i:]) < uint64(len(c.seen))
	}
	if !sound {
		return errors.New("its list of free pages is bad")
	}
	return nil
}

func (c *pageChecker) tree(id uint64) error {
	page, err := c.read(id)
	if err != nil {
		return err
	}
	return c.elements(page)
}

var errBadPage = errors.New("a page points outside itself")

func (c *pageChecker) elements(page []byte) error {
	if len(page) < headerBytes {
		return errBadPage
	}
	kind, count := order.Uint16(page[8:]), int(order.Uint16(page[10:]))
	if kind != leafPage && (kind != branchPage || count == 0) || headerBytes+count*elementBytes > len(page) {
		return errBadPage
	}
	for i := range count {
		element := page[headerBytes+i*elementBytes:]
		field := func(n int) uint64 { return uint64(order.Uint32(element[4*n:])) }
		var err error
		switch size := uint64(len(element)); {
		case kind == branchPage && field(0)+field(1) <= size: // position, key size, child
			err = c.tree(order.Uint64(element[8:]))
		case kind == branchPage || field(1)+field(2)+field(3) > size: // flags, position, key size, value size
			err = errBadPage
		case field(0)&bucketFlag != 0:
			err = c.bucket(element[field(1)+field(2):][:field(3)])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *pageChecker) bucket(value []byte) error {
	if len(value) < bucketBytes {
		return errBadPage
	}
	if root := order.Uint64(value); root != 0 {
		return c.tree(root)
	}
	return c.elements(value[bucketBytes:])
}
