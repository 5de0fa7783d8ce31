// Package page shows a cluster in a browser, as HTML without a script.
//
// It holds no rules of its own. The judgements are those of statuscmd, and each button runs a command of the command
// line. It checks nobody's rights either: the package loopback stands before it, and puts it under a random path,
// which is why all its links are relative.
package page

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"embed"
	"html/template"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

//go:embed templates style.css
var assets embed.FS

// Runner runs a command line that begins with a noun and a verb, and reports whether it has succeeded.
type Runner func(args []string, output io.Writer) bool

type site struct {
	client    *client.Client
	run       Runner
	templates *template.Template
	jobs      sync.Map // from the ID in a form to its *job
}

// New returns the page's handler. advise words a message's commands as the user would type them.
func New(c *client.Client, advise func(string) string, run Runner) http.Handler {
	s := &site{client: c, run: run}
	s.templates = template.Must(template.New("").Funcs(template.FuncMap{
		// The templates escape HTML. This also shows control characters, with which one name could pass for another.
		"text":   display.Line,
		"advise": advise,
		// The driver's time zone need not be the user's.
		"time":  func(t time.Time) string { return view.LocalTime(t) + t.Local().Format(" MST") },
		"age":   func(t time.Time) string { return view.Age(time.Since(t)) },
		"newID": rand.Text,
	}).ParseFS(assets, "templates/*.html"))
	routes := http.NewServeMux()
	routes.Handle("GET /style.css", http.FileServerFS(assets))
	for pattern, handle := range map[string]func(http.ResponseWriter, *http.Request) error{
		"GET /{$}": s.overview, "GET /volumes": s.volumes, "GET /deleted": s.deleted, "GET /volume": s.volume,
		"GET /files": s.files, "GET /download": s.download,
		"GET /revert": s.askToRevert, "GET /promote": s.askToPromote, "POST /job": s.startJob, "GET /job": s.showJob,
	} {
		routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/html; charset=utf-8")
			if err := handle(w, r); err != nil {
				statusOf := map[int]int{exit.Invalid: http.StatusBadRequest, exit.NotFound: http.StatusNotFound, exit.Conflict: http.StatusConflict}
				w.WriteHeader(cmp.Or(statusOf[exit.Code(err)], http.StatusInternalServerError))
				_ = s.render(w, "error", exit.Message(err))
			}
		})
	}
	return routes
}

// render ignores a browser that has gone, since there is nobody left to tell.
func (s *site) render(w http.ResponseWriter, name string, data any) error {
	var page bytes.Buffer
	if err := s.templates.ExecuteTemplate(&page, name, data); err != nil {
		return err
	}
	_, _ = page.WriteTo(w)
	return nil
}

// part is as much of a list as one page shows.
type part[T any] struct {
	Items              []T
	First, Last, Total int    // counted from 1
	Previous, Next     string // links, or empty at the ends
}

// partOf returns the items from the position that a request names.
func partOf[T any](r *http.Request, all []T, size int) part[T] {
	query := r.URL.Query()
	from, _ := strconv.Atoi(query.Get("from"))
	if from < 0 || from >= len(all) {
		from = 0
	}
	link := func(from int) string {
		query.Set("from", strconv.Itoa(from))
		return "?" + query.Encode()
	}
	to := min(from+size, len(all))
	p := part[T]{Items: all[from:to], First: from + 1, Last: to, Total: len(all)}
	if from > 0 {
		p.Previous = link(max(from-size, 0))
	}
	if to < len(all) {
		p.Next = link(to)
	}
	return p
}
