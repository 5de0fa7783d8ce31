package blocks

import (
	"context"
	"iter"
	"os"
	"sort"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// Extent says that a run of an image's blocks lies in a pack from one slot on. A slot is a block of the pack's file.
type Extent struct {
	Run
	Slot int64
}

// Find returns the index of the first of some sorted runs that ends after a block.
func Find[R interface{ End() int64 }](runs []R, block int64) int {
	return sort.Search(len(runs), func(i int) bool { return runs[i].End() > block })
}

// Index tells what a pack holds.
type Index struct {
	// Extents are in the order of their blocks.
	Extents []Extent
	// Sums has the checksum of each slot.
	Sums []uint64
	// Zeros are the blocks that the pack says to be zeros, which take no slot.
	Zeros *Set
}

// Blocks returns all the blocks of which the pack says anything.
func (x Index) Blocks() *Set {
	all := x.Zeros.Clone()
	for _, e := range x.Extents {
		all.Add(e.Run)
	}
	return all
}

// Packer is a writer that puts scattered blocks into a file one after the other, which disks do far faster than to put
// each at its own place. A block that is written again takes its old slot.
type Packer struct {
	*Output
	sums []uint64

	data, zeros Set
	inOrder     []Extent        // the blocks that came after all others
	outOfOrder  map[int64]int64 // the slots of the rest
}

// NewPacker returns a writer to an empty file, which leaves the slots before firstSlot free.
func NewPacker(ctx context.Context, file *os.File, firstSlot int64, floor *tree.Floor) *Packer {
	return &Packer{Output: NewGrowingOutput(ctx, file, floor), sums: make([]uint64, firstSlot), outOfOrder: map[int64]int64{}}
}

// Bytes returns how long the file is once it is finished.
func (p *Packer) Bytes() int64 { return int64(len(p.sums)) * Size }

func (p *Packer) slotOf(block int64) (slot int64, has bool) {
	if last := len(p.inOrder) - 1; last < 0 || block >= p.inOrder[last].End() {
		return 0, false
	}
	if e := p.inOrder[Find(p.inOrder, block)]; e.First <= block {
		return e.Slot + block - e.First, true
	}
	slot, has = p.outOfOrder[block]
	return slot, has
}

func (p *Packer) Write(first int64, data []byte) error {
	r := Run{first, int64(len(data) / Size)}
	p.data.Add(r)
	for block := first; block < r.End(); block, data = block+1, data[Size:] {
		slot, has := p.slotOf(block)
		if !has {
			slot = p.addSlot(block)
		}
		p.sums[slot] = Sum(data[:Size])
		if err := p.Output.Write(slot, data[:Size]); err != nil {
			return err
		}
	}
	return nil
}

func (p *Packer) addSlot(block int64) int64 {
	slot := int64(len(p.sums))
	if last := len(p.inOrder) - 1; last >= 0 && block < p.inOrder[last].End() {
		p.outOfOrder[block] = slot
	} else {
		p.inOrder = extend(p.inOrder, block, slot)
	}
	p.sums = append(p.sums, 0)
	return slot
}

// extend adds one block to the end of some extents.
func extend(extents []Extent, block, slot int64) []Extent {
	if last := len(extents) - 1; last >= 0 && extents[last].End() == block && extents[last].Slot+extents[last].Count == slot {
		extents[last].Count++
		return extents
	}
	return append(extents, Extent{Run{block, 1}, slot})
}

func (p *Packer) Zero(r Run) error {
	p.zeros.Add(r)
	p.data.Remove(r)
	return nil
}

// Finish writes what is left, and does not sync the file.
func (p *Packer) Finish() (Index, error) {
	x := Index{Sums: p.sums, Zeros: p.zeros.Subtract(&p.data)}
	for r := range p.data.Runs() {
		for block := r.First; block < r.End(); block++ {
			slot, _ := p.slotOf(block)
			x.Extents = extend(x.Extents, block, slot)
		}
	}
	return x, p.Flush()
}

// NoSlot is the slot of an extent of zeros.
const NoSlot = -1

// Locate yields, in order, where the pack has those of its blocks that are in a set.
func (x Index) Locate(set *Set) iter.Seq[Extent] {
	return func(yield func(Extent) bool) {
		for r := range x.Blocks().Intersect(set).Runs() {
			for r.Count > 0 {
				part := Extent{r, NoSlot}
				if i := Find(x.Extents, r.First); i < len(x.Extents) && x.Extents[i].First > r.First {
					part.Count = min(r.Count, x.Extents[i].First-r.First)
				} else if i < len(x.Extents) {
					part.Count, part.Slot = min(r.Count, x.Extents[i].End()-r.First), x.Extents[i].Slot+r.First-x.Extents[i].First
				}
				if !yield(part) {
					return
				}
				r = Run{part.End(), r.Count - part.Count}
			}
		}
	}
}

// Unpack gives a writer, in order, those blocks of a pack that are in a set. It does not check them.
func Unpack(ctx context.Context, file *os.File, x Index, set *Set, to Writer) error {
	data := buffers.Get().(*buffer)
	defer buffers.Put(data)
	var held Run // the slots that are in data
	for e := range x.Locate(set) {
		err := ctx.Err()
		if err == nil && e.Slot == NoSlot {
			err = to.Zero(e.Run)
		}
		for done := int64(0); err == nil && e.Slot != NoSlot && done < e.Count; done += bufferBlocks {
			slots := Run{e.Slot + done, min(e.Count-done, bufferBlocks)}
			if err = readAhead(file, data, &held, slots, int64(len(x.Sums))); err == nil {
				err = to.Write(e.First+done, data[(slots.First-held.First)*Size:][:slots.Count*Size])
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readAhead sees to it that a buffer holds some slots. If they follow those that it held, it fills the whole buffer.
func readAhead(file *os.File, data *buffer, held *Run, wanted Run, slots int64) error {
	if wanted.First >= held.First && wanted.End() <= held.End() {
		return nil
	}
	if wanted.First >= held.First && wanted.First <= held.End() {
		wanted.Count = min(bufferBlocks, slots-wanted.First)
	}
	*held = wanted
	_, err := file.ReadAt(data[:wanted.Count*Size], wanted.First*Size)
	return err
}
