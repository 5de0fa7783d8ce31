// Package aio gives a disk many direct reads or writes of one file in one system call, by Linux's asynchronous I/O. The
// disk is then notified once for all of them, and no thread waits for each. That takes a third of the processor time of
// as many threads, which a database on the same node would lack.
//
// It is only a quicker way. The caller repeats whatever is left undone by an ordinary call, which also names the error.
package aio

import (
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// MostRequests is how many requests one call takes.
	MostRequests = 16
	// alignment is what the offset, the length and the address of a request must be multiples of.
	alignment = 4096
)

// Request is a range of a file. Its data must be on the heap, where Go never moves it.
type Request struct {
	Offset int64
	Data   []byte
}

// Read fills the requests from a file that is open with O_DIRECT. It returns those that it has not filled whole.
func Read(file *os.File, requests []Request) (undone []Request) {
	return run(file, commandRead, requests)
}

// Write writes requests that do not overlap past the page cache, and returns those that it has not written whole. The file
// must be open without O_DIRECT, and nothing else may read or write through it meanwhile. It still has to be synced.
func Write(file *os.File, requests []Request) (undone []Request) {
	flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_SETFL, flags|unix.O_DIRECT)
	}
	if err != nil {
		return requests
	}
	defer func() { _, _ = unix.FcntlInt(file.Fd(), unix.F_SETFL, flags) }() // These flags were valid before.
	return run(file, commandWrite, requests)
}

// control and event are struct iocb and struct io_event of linux/aio_abi.h. The two fields whose order depends on the
// machine's are always zero.
type (
	control struct {
		index          uint64
		_              [2]uint32
		command        uint16
		_              int16
		fd             uint32
		address, bytes uint64
		offset         int64
		_              [2]uint64
	}
	event struct {
		index, _  uint64
		result, _ int64
	}
)

const commandRead, commandWrite = 0, 1

// queue is one of the kernel's contexts, with the memory that the kernel is pointed to.
type queue struct {
	id       uintptr
	controls [MostRequests]control
	pointers [MostRequests]*control
	events   [MostRequests]event
}

// mostQueues keeps the driver to a small part of the default fs.aio-max-nr, which databases need too.
const mostQueues = 64

// Queues are kept for good, since the kernel takes many milliseconds to destroy one.
var (
	idle = make(chan *queue, mostQueues)
	made atomic.Int32
)

// takeQueue returns nil if all are in use, or if the kernel gives none.
func takeQueue() *queue {
	select {
	case q := <-idle:
		return q
	default:
	}
	if made.Add(1) <= mostQueues {
		q := new(queue)
		if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, MostRequests, uintptr(unsafe.Pointer(&q.id)), 0); errno == 0 {
			return q
		}
	}
	made.Add(-1)
	return nil
}

func run(file *os.File, command uint16, requests []Request) (undone []Request) {
	q := takeQueue()
	if q == nil {
		return requests
	}
	var pins runtime.Pinner
	defer pins.Unpin()
	defer runtime.KeepAlive(file)
	fd, count := uint32(file.Fd()), 0
	for i, r := range requests {
		address := uintptr(unsafe.Pointer(unsafe.SliceData(r.Data)))
		if count == MostRequests || len(r.Data) == 0 || (uint64(r.Offset)|uint64(len(r.Data))|uint64(address))%alignment != 0 {
			undone = append(undone, r)
			continue
		}
		pins.Pin(&r.Data[0])
		q.controls[count] = control{index: uint64(i), command: command, fd: fd, address: uint64(address), bytes: uint64(len(r.Data)), offset: r.Offset}
		q.pointers[count] = &q.controls[count]
		count++
	}
	submitted, _, errno := unix.Syscall(unix.SYS_IO_SUBMIT, q.id, uintptr(count), uintptr(unsafe.Pointer(&q.pointers)))
	if errno != 0 {
		submitted = 0
	}
	for _, c := range q.controls[submitted:count] {
		undone = append(undone, requests[c.index])
	}
	if !q.await(submitted) {
		return requests
	}
	for _, e := range q.events[:submitted] {
		if r := requests[e.index]; e.result != int64(len(r.Data)) {
			undone = append(undone, r)
		}
	}
	idle <- q
	return undone
}

// await returns once the kernel has ended all requests, and so has let go of their data. It reports whether it has their
// events. If not, the queue is gone.
func (q *queue) await(count uintptr) bool {
	for ended := uintptr(0); ended < count; {
		n, _, errno := unix.Syscall6(unix.SYS_IO_GETEVENTS, q.id, count-ended, count-ended, uintptr(unsafe.Pointer(&q.events[ended])), 0, 0)
		if errno == 0 {
			ended += n
		} else if errno != unix.EINTR {
			_, _, _ = unix.Syscall(unix.SYS_IO_DESTROY, q.id, 0, 0) // This waits for them too.
			made.Add(-1)
			return false
		}
	}
	return true
}
