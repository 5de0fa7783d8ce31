package restic

import (
	"bytes"
	"encoding/json"
	"io"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
)

// Progress receives the number of bytes that are done, and the total if that is known.
type Progress func(done, total int64)

// summary is the last line of a backup.
type summary struct {
	SnapshotID string `json:"snapshot_id"`
	Bytes      int64  `json:"total_bytes_processed"`
}

// readProgress returns a writer for the output of a backup or a restore.
func readProgress(progress Progress, last *summary) *lineWriter {
	return &lineWriter{take: func(line []byte) {
		var message struct {
			summary
			Type     string `json:"message_type"`
			Total    int64  `json:"total_bytes"`
			Saved    int64  `json:"bytes_done"`
			Restored int64  `json:"bytes_restored"`
		}
		switch err := json.Unmarshal(line, &message); {
		case err != nil:
		case message.Type == "summary":
			*last = message.summary
		case message.Type == "status" && progress != nil:
			progress(message.Saved+message.Restored, message.Total)
		}
	}}
}

// restic can wait for ever: for an SFTP server that has stopped answering, or for itself once the repository is full.
// Its status lines do not change while it uploads, so the kernel's counters for the process also count as progress.
const (
	// A run without progress counts as stalled after stallTime. That ends it, unless it moves a volume's data: such a
	// run may outwait an outage, for up to longestStall.
	stallTime, longestStall = 45 * time.Second, 2 * time.Minute
	// minTraffic is more than a stalled restic reads and writes for its locks and its retries.
	minTraffic = 64 << 10
	// A process that computes uses at least busyTicks hundredths of each second. It has to do so for busySeconds in a
	// row, since a stalled one still collects its garbage.
	busyTicks, busySeconds = 5, 3
)

// activity is what a run has done since it began.
type activity struct {
	traffic int64 // bytes read and written, without its messages
	ticks   int64 // processor time
	steps   int64 // changes of its status
}

// stallClock tells for how long a run has made no progress. It is given the run's activity once a second.
type stallClock struct {
	atProgress, last activity
	busyFor          int
	idle             time.Duration
}

func (c *stallClock) tick(now activity) (idle time.Duration) {
	c.busyFor++
	if now.ticks-c.last.ticks < busyTicks {
		c.busyFor = 0
	}
	c.last, c.idle = now, c.idle+time.Second
	if now.steps != c.atProgress.steps || now.traffic-c.atProgress.traffic >= minTraffic || c.busyFor >= busySeconds {
		c.atProgress, c.idle = now, 0
	}
	return c.idle
}

// meter follows the output of one run.
type meter struct {
	messageBytes, steps atomic.Int64
	hasOutput           atomic.Bool
	lastStatus          []byte
}

// clocks matches the parts of a status line that change without any progress.
var clocks = regexp.MustCompile(`^\[[\d:]+\]|"seconds_\w+":\d+,|"current_files":.*`)

func (m *meter) takeStatus(line []byte) {
	if status := clocks.ReplaceAll(line, nil); !bytes.Equal(status, m.lastStatus) {
		m.lastStatus = status
		m.steps.Add(1)
	}
}

type writerFunc func(data []byte)

func (f writerFunc) Write(data []byte) (int, error) {
	f(data)
	return len(data), nil
}

// messages returns a writer that keeps what passes through it from counting as traffic.
func (m *meter) messages(w io.Writer) io.Writer {
	return io.MultiWriter(writerFunc(func(data []byte) { m.messageBytes.Add(int64(len(data))) }), w)
}

// output returns the writer for a run's standard output.
func (m *meter) output(in invocation) io.Writer {
	note := writerFunc(func([]byte) { m.hasOutput.Store(true) })
	if in.data != nil {
		return io.MultiWriter(note, in.data)
	}
	writers := []io.Writer{note, &lineWriter{take: m.takeStatus}}
	if in.status != nil {
		writers = append(writers, in.status)
	}
	return m.messages(io.MultiWriter(writers...))
}

// read returns the activity of a process. If the kernel does not provide the counters, every call counts as progress.
func (m *meter) read(pid int) activity {
	var counters procfs.ProcIO
	process, err := procfs.NewProc(pid)
	if err == nil {
		counters, err = process.IO()
	}
	if err != nil {
		return activity{steps: m.steps.Add(1)}
	}
	stat, _ := process.Stat() // The process may have ended just now.
	traffic := int64(counters.RChar + counters.WChar + counters.ReadBytes + counters.WriteBytes)
	return activity{traffic: traffic - m.messageBytes.Load(), ticks: int64(stat.UTime + stat.STime), steps: m.steps.Load()}
}
