package tree

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Links remembers something about each file with several names, until all of them have been met.
type Links[T any] struct {
	mu    sync.Mutex
	files map[inode]linked[T]
}

type linked[T any] struct {
	first T
	unmet uint32
}

// Meet returns the value given with the file's first name, and whether that was an earlier one.
func (l *Links[T]) Meet(n *Node, value T) (first T, again bool) { return l.meet(&n.entry, value) }

func (l *Links[T]) meet(e *entry, value T) (first T, again bool) {
	if e.stat.Nlink < 2 || e.kind() == unix.S_IFDIR {
		return value, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.files == nil {
		l.files = map[inode]linked[T]{}
	}
	id := inodeOf(&e.stat)
	file, again := l.files[id]
	if !again {
		file = linked[T]{value, e.stat.Nlink}
	}
	if file.unmet--; file.unmet == 0 {
		delete(l.files, id)
	} else {
		l.files[id] = file
	}
	return file.first, again
}
