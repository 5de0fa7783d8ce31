package display

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

const redrawEvery = 250 * time.Millisecond

// EraseLine begins each write of a Progress.
const EraseLine = "\r\x1b[K"

// IsTerminal reports whether a reader or writer is a terminal.
func IsTerminal(stream any) bool {
	if remote, ok := stream.(interface{ IsTerminal() bool }); ok {
		return remote.IsTerminal()
	}
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Progress keeps one line up to date during a long operation. It counts the bytes written to it.
type Progress struct {
	to      io.Writer
	writing sync.Mutex
	isDrawn bool
	bytes   atomic.Int64
	task    atomic.Pointer[task]
	stop    chan struct{}
	drawing sync.WaitGroup
}

// task is the part of an operation that is under way.
type task struct {
	doing string
	total int64
	began time.Time
}

// StartProgress starts to draw on w, if that is a terminal. The total is 0 if it is unknown.
func StartProgress(w io.Writer, doing string, total int64) *Progress {
	p := &Progress{to: w, isDrawn: IsTerminal(w) && os.Getenv("TERM") != "dumb", stop: make(chan struct{})}
	p.task.Store(&task{doing, total, time.Now()})
	if p.isDrawn {
		p.drawing.Go(p.draw)
	}
	return p
}

// Set tells the progress of work that is done elsewhere. The clock starts anew with each other thing that it is doing.
func (p *Progress) Set(doing string, bytes, total int64) {
	next := &task{Line(doing), total, time.Now()}
	if last := p.task.Load(); last.doing == next.doing && bytes >= p.bytes.Load() {
		next.began = last.began
	}
	p.bytes.Store(bytes)
	p.task.Store(next)
}

// Remark writes a line that stays, also where no progress is drawn.
func (p *Progress) Remark(text string) {
	if p.isDrawn {
		p.put(EraseLine, Line(text)+"\n")
	} else {
		p.put(Line(text) + "\n")
	}
}

func (p *Progress) put(texts ...string) {
	p.writing.Lock()
	defer p.writing.Unlock()
	for _, text := range texts {
		_, _ = io.WriteString(p.to, text)
	}
}

func (p *Progress) draw() {
	ticker := time.NewTicker(redrawEvery)
	defer ticker.Stop()
	for {
		select {
		case <-p.stop:
			p.put(EraseLine)
			return
		case <-ticker.C:
			now := p.task.Load()
			p.put(EraseLine + now.doing + ": " + progressText(p.bytes.Load(), now.total, time.Since(now.began)))
		}
	}
}

func progressText(bytes, total int64, elapsed time.Duration) string {
	clock := elapsed.Round(time.Second).String()
	if bytes == 0 {
		return clock
	}
	amount := Size(bytes).String()
	if total >= bytes {
		amount += fmt.Sprintf(" of %s (%.0f%%)", Size(total), 100*float64(bytes)/float64(total))
	}
	return fmt.Sprintf("%s, %s/s, %s", amount, Size(float64(bytes)/elapsed.Seconds()), clock)
}

func (p *Progress) Write(data []byte) (int, error) {
	p.bytes.Add(int64(len(data)))
	return len(data), nil
}

// Stop erases the line.
func (p *Progress) Stop() {
	close(p.stop)
	p.drawing.Wait()
}
