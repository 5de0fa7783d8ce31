package changes

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
)

// Cursor follows the changes to an image for one reader, from Log.Begin until Close. The image is tracked for that long
// even if its volume needs no tracking otherwise. Each method fails with ErrLost once a change may have been missed.
type Cursor struct {
	log Log
	// The lock of the log's state guards these.
	changed    *blocks.Set
	lost       error
	hasLimited bool
}

// Begin returns a cursor that has no changes yet.
func (l Log) Begin() (_ *Cursor, err error) {
	c := &Cursor{log: l, changed: new(blocks.Set)}
	l.logs.with(l.id, func(s *state) {
		s.cursors = append(s.cursors, c)
		if err = s.findMount(l.image); err == nil {
			err = s.refresh(l.image)
		}
		c.changed, c.lost = new(blocks.Set), nil
	})
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close may be called again.
func (c *Cursor) Close() {
	c.log.logs.with(c.log.id, func(s *state) {
		s.cursors = slices.DeleteFunc(s.cursors, func(other *Cursor) bool { return other == c })
	})
	c.Unlimit()
}

// Unlimit ends LimitDirty, unless another cursor needs it.
func (c *Cursor) Unlimit() {
	c.log.logs.with(c.log.id, func(s *state) {
		hadLimited := c.hasLimited
		c.hasLimited = false
		if hadLimited && s.device != nil && !slices.ContainsFunc(s.cursors, func(other *Cursor) bool { return other.hasLimited }) {
			s.device.UnlimitDirty()
		}
	})
}

// Take returns the blocks that have been marked since the last call. Their writes may not have ended; see Quiet.
func (c *Cursor) Take() (changed *blocks.Set, err error) {
	c.log.logs.with(c.log.id, func(s *state) {
		if err = s.refresh(c.log.image); err == nil {
			changed, c.changed, err = c.changed, new(blocks.Set), c.lost
		}
	})
	return changed, err
}

// Since returns the blocks in which the image may differ from a bookmark, beyond those that Take has yet to return. It
// returns nil if there is no such bookmark.
func (c *Cursor) Since(name string) (changed *blocks.Set) {
	c.log.logs.with(c.log.id, func(s *state) {
		if s.bookmarks[name] != nil {
			changed = s.bookmarks[name].Clone()
		}
	})
	return changed
}

// Count tells an instant at which no write was in flight from all with more writes before them.
type Count struct {
	device, sectors uint64
	stamp           stamp
}

// Quiet reports whether all writes that have been marked so far have ended. If two calls say so with the same count, the
// image has not changed in between.
func (c *Cursor) Quiet() (count Count, isQuiet bool, err error) {
	c.log.logs.with(c.log.id, func(s *state) {
		if s.device != nil {
			count.device = s.device.Sequence
			count.sectors, isQuiet = s.quiet()
		} else if count.stamp, err = stampAt(c.log.image); err == nil {
			isQuiet = true
		}
		if err == nil {
			err = c.lost
		}
	})
	return count, isQuiet, err
}

// Written returns a count of bytes that grows with each write to the image's device.
func (c *Cursor) Written() (bytes int64) {
	c.log.logs.with(c.log.id, func(s *state) {
		if s.device != nil {
			bytes = int64(s.device.bitmap.Seen()) * 512
		}
	})
	return bytes
}

// LimitDirty limits the unwritten data of the image's filesystem, until Unlimit or Close. It reports whether it could.
func (c *Cursor) LimitDirty(bytes int64) (ok bool) {
	c.log.logs.with(c.log.id, func(s *state) {
		c.hasLimited, ok = true, s.device != nil && s.device.LimitDirty(bytes) == nil
	})
	return ok
}

// KeepLimit lets a limit that another cursor sets last until this one's Unlimit too.
func (c *Cursor) KeepLimit() {
	c.log.logs.with(c.log.id, func(*state) { c.hasLimited = true })
}

// HasDevice reports whether the image is attached to a loop device.
func (c *Cursor) HasDevice() (has bool) {
	c.log.logs.with(c.log.id, func(s *state) { has = s.device != nil })
	return has
}

// Distrust is for an image that is not quiet even though its filesystem is frozen. It returns ErrLost.
func (c *Cursor) Distrust() (err error) {
	c.log.logs.with(c.log.id, func(s *state) {
		if s.device != nil {
			s.miscount()
		} else {
			s.lose("its device has gone")
		}
		err = c.lost
	})
	return err
}

// Keep makes a bookmark for a content that differs from the image only in the changes that have not been taken, and in
// some more blocks, which may be nil.
func (c *Cursor) Keep(name string, differing *blocks.Set) (err error) {
	c.log.logs.with(c.log.id, func(s *state) {
		if err = c.lost; err != nil {
			return
		}
		if s.bookmarks[name] = c.changed.Clone(); differing != nil {
			s.bookmarks[name].Union(differing)
		}
		s.save()
	})
	return err
}
